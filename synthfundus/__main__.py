"""`python -m synthfundus`, which is how launchers such as `torchrun` start the command."""

from importlib.metadata import entry_points

if __name__ == "__main__":
    entry_points(group="console_scripts")["synthfundus"].load()(prog_name="synthfundus")
