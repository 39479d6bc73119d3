from locum.cli.app import main

main()
