"""Conversion of format 1 (release 0.1.0) to the current format, in memory and on load.

No other module knows about format 1, and stored files are never rewritten.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .atomic_io import JsonObject, read_json

FORMAT_VERSION = 2

# The tables below are keyed by section name ("" is the top level). These sections share a table.
_EQUIVALENT_SECTIONS = {
    "shrunk": "",
    "critic": "shape",
    "mask_autoencoder": "autoencoder",
    "mask_denoiser": "denoiser",
    "mask_upscaler": "upscaler",
    "mask_critic": "image_critic",
}
_RENAMED_RECIPE_KEYS = {
    "": {"held_out_share": "validation_fraction"},
    "shape": {
        "patch": "patch_size",
        "head_width": "head_dim",
        "condition_width": "embedding_dim",
        "projection_width": "projection_dim",
    },
    "denoiser": {
        "most_degrees": "max_rotation_degrees",
        "turned": "reorientation_probability",
        "colour_jitter": "color_jitter",
        "cached": "cache_latents",
        "views": "cached_views",
    },
    "schedule": {
        "pieces": "accumulation_steps",
        "optimiser": "optimizer",
        "learning_rates": "learning_rate_overrides",
        "decay": "learning_rate_decay",
    },
    "augmentation": {
        "most_degrees": "max_rotation_degrees",
        "crop": "crop_scale",
        "colour": "color_jitter",
        "haze": "contrast_jitter",
    },
    "autoencoder": {"crop": "crop_size"},
    "student": {
        "rounds": "sampling_rounds",
        "critic_width": "discriminator_width",
        "feature_weight": "feature_adversarial_weight",
    },
    "discriminator": {"rounds": "sampling_rounds"},
    "sampling": {"clip": "clip_sample"},
    "editing": {"most_change": "max_latent_change"},
    "pairs": {"written_size": "output_size"},
    "segmenter": {
        "crop": "crop_size",
        "halved": "downscale_probability",
        "softened": "resample_probability",
        "noise": "max_noise_std",
    },
    "upscaler": {"crop": "crop_size", "critic": "discriminator"},
    "image_critic": {"examples": "sample_count"},
}

# Format 1 omitted these keys when they had these values, whatever the current defaults are.
_OMITTED_VALUES: dict[str, JsonObject] = {
    "": {
        "form": "flat",
        "classes": ["no_dr", "mild", "moderate", "severe", "proliferative"],
        "validation_fraction": None,
        "editing": {
            "inpaint": False,
            "steps": 16,
            "guidance": 12.0,
            "structure_guidance": 1.5,
            "guidance_interval": [0, 1],
            "start": 0.9,
            "anchored": True,
            "max_latent_change": 1.4,
        },
    },
    "schedule": {
        "epochs": None,
        "fewest_steps": 1,
        "most_epochs": None,
        "repeats": 1,
        "accumulation_steps": 1,
        "compile": False,
        "learning_rate_overrides": {},
        "learning_rate_decay": True,
        "adam_beta2": 0.99,
    },
    "autoencoder": {"pixel_loss": "mse", "latent_weight": 0.01},
    "grader": {
        "max_pool": True,
        "augmentation": {
            "max_rotation_degrees": 180,
            "crop_scale": [1, 1],
            "color_jitter": 0,
            "contrast_jitter": 0.2,
        },
    },
    "denoiser": {
        "objective": "flow",
        "l1_weight": 0.0,
        "grade": "equidistant",
        "margin_penalty": 1e-4,
        "structure": False,
        "structure_dropout": 0.1,
        "cache_latents": True,
        "reorientation_probability": 0.0,
        "color_jitter": 0.0,
        "balance": 1.0,
    },
    "student": {"feature_adversarial_weight": 0.0},
    "sampling": {"self_guidance": 0.0, "clip_sample": False},
    "pairs": {"output_size": None, "splits": {}},
}

# Keys that format 1 lacked, with the values that reproduce it. The mask sections have none.
_ADDED_VALUES: dict[str, JsonObject] = {
    "autoencoder": {"adversarial_weight": 0.0, "discriminator_width": 32},
    "denoiser": {
        "full_width_images": None,
        "context": False,
        "affine_probability": 0.0,
        "inpainting_probability": 0.0,
        "supersample": False,
    },
    "segmenter": {"reflex_probability": 0.0},
    "": {"match_sharpness": True, "clearest": 1.0, "device_noise": False},
    "editing": {"inpaint": False},
    "pairs": {"clean_masks": False},
}

# Keys that format 1 accepted, and that never had an effect.
_REMOVED_RECIPE_KEYS = {
    "mask_autoencoder": ("perceptual", "perceptual_weight", "texture_weight"),
    "mask_denoiser": (
        *("structure", "structure_dropout", "cache_latents", "cached_views"),
        *("max_rotation_degrees", "reorientation_probability", "color_jitter"),
    ),
}

# Renamed segments of dotted tensor keys, by file stem.
_UNET_SEGMENTS = {
    "shrink": "downsamplers",
    "grow": "upsamplers",
    "embed_look": "embed_appearance",
    "roots": "sqrt_margins",
}
_TENSOR_SEGMENTS: dict[str, dict[str, str]] = {
    **dict.fromkeys(
        ("denoiser", "mask_denoiser", "student", "segmenter", "disc_finder"), _UNET_SEGMENTS
    ),
    "structure": {"standardise": "standardize"},
    "prior": {"shots": "acquisition", "colours": "mean_colors", "discs": "disc_positions"},
}
# The same for the parameter name prefixes in `learning_rate_overrides`.
_PARAMETER_SEGMENTS = _UNET_SEGMENTS | {
    "critic": "discriminator",
    "maker": "generator",
    "upscaler": "generator",
}


def migrate_tensor_key(key: str, path: Path, metadata: Mapping[str, str] | None) -> str:
    """Return the current name of `key` in the safetensors file at `path`."""
    if metadata and "format_version" in metadata:
        return key
    if key == "signatures":
        return "descriptors"
    return _rename_segments(key, _TENSOR_SEGMENTS.get(path.stem, {}))


def migrate_recipe(content: JsonObject) -> JsonObject:
    """Convert a recipe file of either format. The result may share values with `content`."""
    # Recipes carry no version, but each complete format 1 recipe has this key.
    denoiser = content.get("denoiser")
    is_complete_format_1 = (
        "extends" not in content
        and isinstance(denoiser, dict)
        and isinstance(denoiser.get("schedule"), dict)
        and "optimiser" in denoiser["schedule"]
    )
    content = _rename_recipe_keys(content)
    return _drop_removed_keys(_restore_omitted_values(content) if is_complete_format_1 else content)


def migrate_manifest(content: JsonObject) -> JsonObject:
    """Convert the manifest of a complete output of either format."""
    if content["format_version"] == FORMAT_VERSION:
        return content
    migrate = _MANIFEST_MIGRATIONS.get(content["kind"], dict)
    return migrate(content) | {"format_version": FORMAT_VERSION}


def migrate_evaluation_findings(content: JsonObject, directory: Path) -> JsonObject:
    """Add the copies and verdict that a format 1 set kept only in `directory`/results.json."""
    path = directory / "results.json"
    if (content["format_version"], content["kind"]) != (1, "set") or not path.exists():
        return content
    runs = read_json(path).get("evaluate", {}).values()
    findings = [
        {"real_count": run["real_count"], "rows": None} for run in runs if run.get("copies")
    ]
    failures = [run["warnings"] for run in runs if run["verdict"].startswith("Do not use")]
    failed_evaluation = {"warnings": failures[-1]} if failures else None
    return content | {"copy_findings": findings, "failed_evaluation": failed_evaluation}


def _rename_keys(content: JsonObject, **new_names: str) -> JsonObject:
    return {new_names.get(key, key): value for key, value in content.items()}


def _rename_segments(dotted_name: str, new_names: Mapping[str, str]) -> str:
    return ".".join(new_names.get(segment, segment) for segment in dotted_name.split("."))


def _rename_recipe_keys(value: Any, section: str = "") -> Any:
    if not isinstance(value, dict):
        return value
    if section == "learning_rates":
        return {_rename_segments(str(key), _PARAMETER_SEGMENTS): x for key, x in value.items()}
    new_names = _RENAMED_RECIPE_KEYS.get(_EQUIVALENT_SECTIONS.get(section, section), {})
    return {new_names.get(key, key): _rename_recipe_keys(x, key) for key, x in value.items()}


def _drop_removed_keys(section: JsonObject, name: str = "") -> JsonObject:
    return {
        key: _drop_removed_keys(value, key) if isinstance(value, dict) else value
        for key, value in section.items()
        if key not in _REMOVED_RECIPE_KEYS.get(name, ())
    }


def _restore_omitted_values(section: JsonObject, name: str = "") -> JsonObject:
    omitted = _OMITTED_VALUES.get(_EQUIVALENT_SECTIONS.get(name, name), {})
    restored = omitted | _ADDED_VALUES.get(name, {}) | section
    for key, value in section.items():
        if isinstance(value, dict) and key not in ("shrunk", "learning_rate_overrides"):
            restored[key] = _restore_omitted_values(value, key)
    if name == "" and isinstance(restored.get("filters"), dict):
        defaults = {"one_disc": False, "clear_vessels": True, "max_fid": None}
        restored["filters"] = defaults | restored["filters"]
    shape = restored.get("shape")
    if isinstance(shape, dict) and "kind" not in shape:
        if name.endswith("denoiser"):
            restored["shape"] = {"kind": "unet", "shallow_head": False} | shape
        elif name.endswith("autoencoder"):
            restored["shape"] = {"kind": "plain"} | shape
    return restored


def _migrate_data(data: JsonObject) -> JsonObject:
    # Without the key, any source may have been split automatically.
    source_names = [source["name"] for source in data["sources"]]
    return {"auto_split_sources": source_names} | _rename_keys(
        data, split_by_us="auto_split_sources"
    )


def _migrate_model_record(model: JsonObject) -> JsonObject:
    """Convert a model's manifest, or the subset of it that a lineage records."""
    model = _rename_keys(model, parts="components")
    model["data"] = _rename_keys(
        model["data"],
        trained_on="training_counts",
        held_out="validation_counts",
        ungraded="ungraded_counts",
    )
    if "recipe" in model:
        model["recipe"] = migrate_recipe(model["recipe"])
        model["audit"] = _rename_keys(model["audit"], sound="clean")
        model["components"] = {
            name: _rename_keys(record, parameters="parameter_count", held_out="validation_metrics")
            for name, record in model["components"].items()
        }
    if pairs := model.get("pairs"):
        model["pairs"] = pairs | {
            "audit": _rename_keys(pairs["audit"], sound="clean"),
            "masks": _rename_keys(pairs["masks"], traced="annotated"),
        }
    if "parents" in model:
        model["parents"] = [_migrate_model_record(parent) for parent in model["parents"]]
    return model


def _migrate_model(model: JsonObject) -> JsonObject:
    return _migrate_model_record(model) | {"exported": "repo" in model}


def _migrate_set(manifest: JsonObject) -> JsonObject:
    manifest = _rename_keys(manifest, graders="grader_checksums")
    model, settings = manifest["model"], manifest["settings"]
    if "size" not in manifest:
        manifest["size"] = model["recipe"]["size"]
    if "grader_checksums" not in manifest:
        grader_checksum = settings["filtered"] and model["files"].get("grader.safetensors")
        manifest["grader_checksums"] = [grader_checksum] if grader_checksum else []
    if checksum := (manifest.get("checked_against") or {}).get("checksum"):
        manifest["searched_data"] = [checksum]
    if "sampling" in settings:
        sampling = _rename_recipe_keys(settings["sampling"], "sampling")
        manifest["settings"] = settings | {"sampling": _OMITTED_VALUES["sampling"] | sampling}
    for key in ("model", "filter_model"):
        if manifest.get(key):
            manifest[key] = _migrate_model_record(manifest[key])
    return {"splits": {"train": manifest["count"]}, "paired": False, "graded": True} | {
        **manifest,
        "earlier_filters": [*map(_migrate_model_record, manifest.get("earlier_filters", ()))],
        "exported": "repo" in manifest,
    }


_MANIFEST_MIGRATIONS: dict[str, Callable[[JsonObject], JsonObject]] = {
    "data": _migrate_data,
    "model": _migrate_model,
    "set": _migrate_set,
}
