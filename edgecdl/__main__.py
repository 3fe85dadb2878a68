from edgecdl.cli import main

main(prog_name="edgecdl")
