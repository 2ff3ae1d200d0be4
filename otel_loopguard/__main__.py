from ._commands.app import main

main()
