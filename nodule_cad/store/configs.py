"""Building objects from a bundle's configs, with the checks that MONAI leaves out."""

from __future__ import annotations

import difflib
import inspect
import json
import os
import re
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow
from yaml import YAMLError

from data_prep.errors import InputError, one_line
from nodule_cad.store.layout import bundle_name, find_bundle, is_bundle
from nodule_cad.store.migration import migrated

Config = dict[str, Any]
_REFERENCE = re.compile(r"@\w+(?:(?:#|::)\w+)*")
_READ_AGAIN = ("prior", "weights")
_BEING_BUILT: ContextVar[Config | None] = ContextVar("config", default=None)


def as_config_path(value: object) -> object:
    """MONAI rewrites '#' in text, and takes a leading '$', '@' or '%' for code. It leaves a Path alone."""
    if not isinstance(value, str):
        return value
    return Path(value) if (os.path.exists(value) if value.startswith(("$", "@", "%")) else "#" in value) else value


def read_config(root: Path, *names: str | Path) -> Config:
    """The named files of the bundle's `configs` folder, each laid over the one before, in this release's form."""
    try:
        config = ConfigParser.load_config_files([root / "configs" / name for name in names])
    except (OSError, ValueError, KeyError, YAMLError) as error:
        raise InputError(f"The configs of {root} cannot be read ({one_line(error)}). Check the files.") from error
    return {**migrated(config, root), "bundle_root": as_config_path(str(root))}


def build(config: Config | ConfigParser, item: str, ready: Mapping[str, object] | None = None) -> Any:
    """Instantiate one item, using the objects that are `ready` in place of the items with their ids.

    MONAI buries the cause of a failure under its own errors; this digs it out.
    """
    parser = config if isinstance(config, ConfigParser) else ConfigParser({**config, **(ready or {})})
    token = _BEING_BUILT.set(config.get() if isinstance(config, ConfigParser) else config)
    try:
        return parser.get_parsed_content(item)
    except (RuntimeError, KeyError, ValueError, ModuleNotFoundError) as error:
        cause: BaseException = error
        while not isinstance(cause, InputError) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, InputError):
            raise cause from None
        raise InputError(f"The config's '{item}' cannot be built ({one_line(cause)}). Check the options.") from error
    finally:
        _BEING_BUILT.reset(token)


def current_config() -> Config:
    """The config that the caller is being built from, as plain data. Empty if it is built by hand."""
    config = _BEING_BUILT.get()
    if config is None:
        workflow = running_workflow()
        config = workflow.parser.get() if workflow else {}
    return _as_plain_data(config)


def spelt_out(config: Config, item: str, ignoring: Collection[str] = ()) -> Any:
    """An item with each reference replaced by what it refers to, but for the ids to ignore. Nothing is built."""
    parser = ConfigParser(_as_plain_data(config))
    parser.resolve_macro_and_relative_ids()

    def referred(reference: str) -> Any:
        name = reference[1:].replace("#", "::")
        return reference if name in ignoring else spell(parser.get(name))

    def spell(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: spell(part) for name, part in value.items()}
        if isinstance(value, list):
            return list(map(spell, value))
        if isinstance(value, str) and value.startswith("$"):
            return _REFERENCE.sub(lambda found: repr(referred(found[0])), value)
        return referred(value) if isinstance(value, str) and _REFERENCE.fullmatch(value) else value

    return spell(parser.get(item))


def as_stored(config: Config, root: Path) -> Config:
    """A run's config as an output folder keeps it, to work its results out again from any directory."""
    paths = {name: os.path.abspath(os.path.expanduser(str(config[name]))) for name in _READ_AGAIN if config.get(name)}
    unused: Config = {"dataset_dir": None, "output_dir": None, "patients": None, "handlers": [], "_meta_": {}}
    return {**config, **paths, **unused, "bundle_root": os.path.abspath(root), "bundle": bundle_name(root)}


def from_stored(stored: Config, output: Path) -> Config:
    """If its bundle has gone, as with an environment that was made anew, the shipped one stands in."""
    root = Path(stored["bundle_root"])
    root = root if is_bundle(root, stored["bundle"]) else find_bundle(stored["bundle"])
    paths = {name: Path(stored[name]) for name in _READ_AGAIN if stored.get(name)}
    return {**migrated(stored, root), **paths, "bundle_root": root, "output_dir": output}


def _as_plain_data(config: Config) -> Config:
    return json.loads(json.dumps(config, default=str))


def check_names(given: Mapping[str, Any], known: Collection[str], config: Config) -> None:
    """Refuse an option that the bundle does not have and that nothing in the config refers to."""
    used = set(re.findall(r"[@%](\w+)", repr(config)))
    for name in sorted(given.keys() - set(known) - used):
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"Did you mean '{close[0]}'?" if close else "The bundle's config file lists its options."
        raise InputError(f"There is no option '{name}'. {remedy}")


def running_workflow() -> ConfigWorkflow | None:
    """The workflow that is building or running the caller. MONAI gives a component no other way to reach it."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), ConfigWorkflow):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
