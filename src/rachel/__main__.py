from rachel.cli import main

main()
