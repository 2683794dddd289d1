"""The resolved grading experiment: load the real images, then train and compare the arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ...datasets.prepared import PreparedDataset
from ...ingest.dataset_import import DataSource
from ...ingest.lookup import resolve_cached_dataset
from ...runtime.logging import log_info
from ...storage.tensor_io import TensorDict, load_or_compute_tensors
from ...storage.workspace import Workspace
from .arms import plan_arms
from .classifier import ClassifierTrainer
from .pools import OTHER_REAL, REAL, VALIDATION, ImagePool, PoolLoader
from .table import ArmComparison, compare_arms


@dataclass(frozen=True)
class GradingExperiment:
    """A classifier, the pools that its arms train on, and the pools that score them."""

    trainer: ClassifierTrainer
    training_pools: dict[str, ImagePool]
    validation_pool: ImagePool
    test_pools: dict[str, ImagePool]

    @classmethod
    def load(
        cls,
        trainer: ClassifierTrainer,
        loader: PoolLoader,
        dataset: PreparedDataset,
        tests: Sequence[DataSource],
        other_real: Sequence[DataSource],
        workspace: Workspace,
    ) -> "GradingExperiment":
        """Load every real pool. The caller adds the synthetic one to `training_pools`.

        Args:
            trainer: Trains each arm's classifier.
            loader: Decodes the pools.
            dataset: Supplies the real training and validation pools, and any test split.
            tests: External test sets.
            other_real: The real data of the control arms.
            workspace: Caches `tests` and `other_real` once they are prepared.
        """
        resolve = partial(
            resolve_cached_dataset, workspace, resolution=loader.resolution, classes=loader.classes
        )
        real_pool, validation_pool = loader.load_training_and_validation(dataset)
        test_pools = loader.load_tests(dataset, [resolve([source]) for source in tests])
        training_pools = {REAL: real_pool}
        if other_real:
            training_pools[OTHER_REAL] = loader.load_real(resolve(other_real), "train")
        return cls(trainer, training_pools, validation_pool, test_pools)

    @property
    def evaluation_pools(self) -> dict[str, ImagePool]:
        return {VALIDATION: self.validation_pool, **self.test_pools}

    @property
    def all_pools(self) -> dict[str, ImagePool]:
        return self.training_pools | self.evaluation_pools

    def count_grades(self) -> dict[str, list[int]]:
        """Return each pool's image count per grade."""
        return {
            name: torch.bincount(
                pool.dataset.grades, minlength=len(self.trainer.config.classes)
            ).tolist()
            for name, pool in self.all_pools.items()
        }

    def run_arms(self, ratios: Sequence[float], seed_count: int, directory: Path) -> ArmComparison:
        """Train every arm with every seed, caching each run's logits in `directory`."""
        grades = {name: pool.dataset.grades for name, pool in self.training_pools.items()}
        arms, pools = plan_arms(grades, ratios), (self.training_pools, self.evaluation_pools)
        logits: dict[str, list[TensorDict]] = {arm.name: [] for arm in arms}
        for number, arm in enumerate(arms, 1):
            log_info(f"Arm {number} of {len(arms)}: {arm.name}")
            for seed in range(seed_count):
                run_directory = directory / f"{arm.fingerprint[:12]}-{seed}"
                train = partial(self.trainer.train_and_predict, arm, seed, *pools, run_directory)
                path = run_directory.with_suffix(".safetensors")
                logits[arm.name].append(load_or_compute_tensors(path, train))
        return compare_arms(arms, logits, self.evaluation_pools, self.trainer.config.classes)
