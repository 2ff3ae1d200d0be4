"""What the guard needs of the process and the machine: locks, logging, exit and files."""
