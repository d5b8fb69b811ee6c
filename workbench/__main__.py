from workbench.commands.main import main

main()
