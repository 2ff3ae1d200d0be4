"""The judge: its settings, when it is asked, what it is shown, and what its opinion does."""
