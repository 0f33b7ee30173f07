from shotcaller.cli import main

main()
