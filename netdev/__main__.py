from netdev.cli import main

main(prog_name="netdev")
