from dtype_bridge.cli.app import main

main()
