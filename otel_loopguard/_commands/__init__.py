"""The command line. Each command has a module or a package."""
