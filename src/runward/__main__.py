from runward._cli import main

main()
