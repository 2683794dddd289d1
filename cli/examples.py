"""The example that ends each command's help."""

from synthfundus.runtime.bundled_recipes import list_bundled_recipes

# Command -> example arguments.
EXAMPLES = {
    "": ["generate --n 100"],
    "benchmark": ["speed --model starter"],
    "prepare": ["photos --labels grades.csv"],
    "train": ["photos --from starter", "photos --recipe gpu --set seed=1"],
    "generate": ["--stage severe --n 1000", "--pairs --size 512 --n 100"],
    "filter": ["my-images --model starter --real photos"],
    "evaluate": ["--real photos"],
    "counterfactual": ["eye.jpg --stage 0"],
    "sweep": ["--model starter --n 32"],
    "export": ["--out images"],
    "publish": ["--repo OWNER/NAME", "--dry-run"],
    "list": ["--workspace synthfundus-work"],
    "info": ["starter"],
    "benchmark grading": ["photos --from starter --test other-clinic"],
    "benchmark hardware": ["--recipe gpu"],
    "benchmark speed": ["--model starter"],
    "benchmark training": ["--minutes 24"],
    "benchmark conditioning": ["photos --minutes 15"],
    "benchmark lesions": ["DATA --model MODEL"],
    "benchmark vessels": ["DRIVE --model starter"],
}


def build_epilog(command: str) -> str:
    """Return the text below the options in the help of `synthfundus COMMAND`."""
    lines = [f"  {f'synthfundus {command}'.strip()} {arguments}" for arguments in EXAMPLES[command]]
    # Click does not rewrap a paragraph that starts with a backspace character.
    paragraphs = ["\n".join(["\b", "Example:", *lines])]
    if command == "train":
        paragraphs.insert(0, "\n  ".join(["\b\nRecipes:", *list_bundled_recipes()]))
    return "\n\n".join(paragraphs)
