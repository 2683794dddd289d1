"""The type of path parameters in the public API."""

import os

PathLike = str | os.PathLike[str]
