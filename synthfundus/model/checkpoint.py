"""A model directory: one safetensors file for each component, a recipe, a card and a manifest.

The optimizer state from which interrupted training resumes is in `training.state`.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ..config.recipe import Recipe
from ..runtime import distributed
from ..runtime.device import DeviceContext
from ..runtime.device_choice import uses_cuda
from ..storage.manifests import ModelManifest
from ..storage.outputs import read_manifest, verify_files
from ..storage.recipe_files import RECIPE_FILENAME, load_recipe
from ..storage.tensor_io import TensorDict, load_tensors
from ..transforms.normalization import NORMALIZATIONS, Normalization
from .statistics import STATISTICS_NAME, TrainingStatistics

DESCRIPTOR_KEY = "descriptors"
# The batch size of a model that was trained on a GPU would overflow a CPU's caches.
_MAX_CPU_BATCH_SIZE = 16


@dataclass(frozen=True)
class Checkpoint:
    """Loads the tensors of a finished or partly trained model, by component name.

    Attributes:
        path: The model directory.
        recipe: The recipe to build networks from, which may override the stored one.
        device_context: The device and precision of the loaded networks.
    """

    path: Path
    recipe: Recipe
    device_context: DeviceContext

    @property
    def normalization(self) -> Normalization:
        """The input representation of the model's networks."""
        return NORMALIZATIONS[self.recipe.form]

    def get_tensor_path(self, name: str) -> Path:
        """Return the path of the safetensors file `name`."""
        return self.path / f"{name}.safetensors"

    def has_tensors(self, name: str) -> bool:
        """Return whether the file `name` exists. In a distributed run all ranks must call this."""
        return distributed.run_on_main_process(self.get_tensor_path(name).exists)

    def load_weights[Network: nn.Module](self, name: str, network: Network) -> Network:
        """Load component `name` into `network`, and return it on the device in inference mode.

        If the component has not been trained yet, `network` keeps its weights.
        """
        if self.has_tensors(name):
            network.load_state_dict(load_tensors(self.get_tensor_path(name)))
        return self.device_context.prepare_for_inference(network)

    def load_tensors(self, name: str) -> TensorDict:
        """Load the file `name` onto the device."""
        return _upcast_half(load_tensors(self.get_tensor_path(name), self.device_context.device))

    def load_descriptors(self, name: str) -> list[Tensor]:
        """Return the descriptors of index `name` as a list, empty for a published model."""
        tensors = self.load_tensors(name) if self.get_tensor_path(name).exists() else {}
        return [tensors[DESCRIPTOR_KEY]] if DESCRIPTOR_KEY in tensors else []

    def load_training_statistics(self) -> TrainingStatistics:
        """Load the training statistics onto the CPU."""
        tensors = load_tensors(self.get_tensor_path(STATISTICS_NAME))
        return TrainingStatistics.from_tensors(_upcast_half(tensors))


def _upcast_half(tensors: TensorDict) -> TensorDict:
    """Convert a published model's float16 to float32. Descriptors stay float16 to save memory."""
    return {
        key: tensor.float() if tensor.dtype == torch.float16 and key != DESCRIPTOR_KEY else tensor
        for key, tensor in tensors.items()
    }


def read_model(path: Path) -> tuple[Recipe, ModelManifest]:
    """Verify the model at `path`, and return its recipe, adapted to this machine, and manifest.

    Raises:
        UserError: If `path` is not a complete model, or a file fails its checksum.
    """
    manifest = read_manifest(path, ModelManifest)
    verify_files(path, manifest)
    recipe = load_recipe(path / RECIPE_FILENAME)
    if not uses_cuda():
        recipe = recipe.with_overrides({"batch_size": min(recipe.batch_size, _MAX_CPU_BATCH_SIZE)})
    return recipe, manifest
