"""Splits of images that lie in a folder for each class."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from timetrial.common.errors import UsageError
from timetrial.datasets import split_files
from timetrial.datasets.images import scans
from timetrial.datasets.images.recipe import Recipe
from timetrial.datasets.images.scans import Scanned
from timetrial.datasets.images.sources import Files

#: What may lie among a class's images. Any other file there must be one, whatever its name.
_NOT_IMAGES = (".csv", ".db", ".ini", ".json", ".md", ".tar", ".txt", ".xml")
_IMAGES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
_MOST_CLASSES_SHOWN = 12


@dataclasses.dataclass(frozen=True)
class Found:
    splits: dict[str, Scanned] = dataclasses.field(default_factory=dict)
    #: The splits up to revision 2, where they were others.
    before: dict[str, Scanned] = dataclasses.field(default_factory=dict)
    contents: dict[str, str] = dataclasses.field(default_factory=dict)
    left_out: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Listing:
    labelled: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    #: Whether each lies behind a link to a folder, which wasn't followed up to revision 2.
    is_linked: list[bool] = dataclasses.field(default_factory=list)
    others: list[str | Path] = dataclasses.field(default_factory=list)


def read(root: Path, recipe: Recipe, test_files: Sequence[Path] | None = None) -> Found:
    """`root` holds a folder for each split, or else the classes, of which a tenth is held out.

    With `test_files`, the caller reads those in place of a folder for that split.
    """
    given = split_files.find(root, None).using(test_files or ())
    homes = {name: paths[0] for name, paths in given.splits.items()}
    unused: list[str | Path] = [*given.others] if homes else []
    # A competition's test images come without their classes.
    if "test" in homes and (test_files is not None or not _folders_in(homes["test"])):
        unused.append(homes.pop("test"))
    classes = _classes(homes.get("train", root), recipe.classes, is_split=bool(homes))
    listings = {name: _listed(home, classes, bool(homes)) for name, home in homes.items()}
    listings = listings or {"train": _listed(root, classes, is_split=False)}
    _check_all_are_trained_on(listings, homes.get("train", root), classes)
    unused += [path for listing in listings.values() for path in listing.others]
    found = Found(left_out=[*split_files.passed_over(unused, root, "no image of a split's class")])
    for name, listing in listings.items():
        whole = scans.scanned(Files(listing.labelled), homes.get(name, root), recipe)
        is_old = ~np.array(listing.is_linked)
        if frames := whole.names(whole.found["has_frames"]):
            found.left_out.append(
                f"The frames after the first, in {len(frames):,} of the images: "
                f"{split_files.named(frames, root)}."
            )
        parts = {name: (is_old | True, is_old, f"{homes[name].name}/")} if homes else {}
        for split, (is_in, was_in, how) in (parts or _held_out(whole, is_old, root, found)).items():
            found.splits[split] = whole.where(is_in)
            if (is_in != was_in).any():
                found.before[split] = whole.where(was_in)
            counts = np.bincount(whole.found["label"][is_in], minlength=len(classes))
            found.contents[split] = f"{how}, {_described(classes, counts, recipe.classes)}"
    return found


def _held_out(
    whole: Scanned, is_old: np.ndarray, root: Path, found: Found
) -> dict[str, tuple[np.ndarray, np.ndarray, str]]:
    """For each split, which images are in it, which were up to revision 2, and a phrase."""
    names = (os.path.relpath(path, root) for path in whole.source.paths)
    is_held = np.array([split_files.is_held_out(name) for name in names])
    pictures = whole.found["picture"]
    is_copy = np.isin(pictures, pictures[is_held]) & ~is_held
    reason = "the same picture as a held-out image"
    found.left_out.extend(split_files.passed_over(whole.names(is_copy), root, reason))
    if not is_held.any():
        raise UsageError(
            f"{root} has too few images to hold out a tenth. Put the classes in train/ and val/."
        )
    return {
        "train": (~is_held & ~is_copy, ~is_held & is_old, "the images that aren't held out"),
        "validation": (is_held, is_held & is_old, "about a tenth, held out by file name"),
    }


def _folders_in(folder: Path) -> list[Path]:
    return [each for each in split_files.listed(folder) if each.is_dir()]


def _classes(home: Path, outputs: int, is_split: bool) -> list[str]:
    """In the order of their labels."""
    folders = _folders_in(home)
    if len(folders) < 2:
        raise UsageError(
            f"{home} needs a folder of images for each of two or more classes. It has "
            f"{split_files.named(split_files.listed(home), home) or 'nothing'}."
        )
    if not is_split or len(folders) != outputs:
        _check_are_classes(home, folders, is_split)
    if len(folders) > outputs:
        raise UsageError(
            f"{home} has {len(folders):,} classes: {split_files.named(folders, home)}. Set "
            f"`classes = {len(folders)}` under [model] in a workload file."
        )
    return [folder.name for folder in folders]


def _check_are_classes(home: Path, folders: list[Path], is_split: bool) -> None:
    """They may be splits of other names, or hold the splits."""
    inner = [_folders_in(folder) for folder in folders]
    advice = "Arrange the images as train/CLASS/ and val/CLASS/, and set `classes` under [model]."
    if len(shared := set.intersection(*({path.name for path in each} for each in inner))) > 1:
        outer = split_files.named(folders, home)
        below = split_files.named([folders[0] / name for name in sorted(shared)], folders[0])
        raise UsageError(
            f"it isn't clear what the classes are in {home}: {outer} all hold {below}. {advice}"
        )
    for path in () if is_split else itertools.chain(*inner):
        if split_files.splits_in(path.name) - {"train"}:
            raise UsageError(f"{path} is named like a split, and would be trained on. {advice}")


def _listed(home: Path, classes: list[str], is_split: bool) -> _Listing:
    listing, seen = _Listing(), {os.path.realpath(home): str(home)}
    loose: list[str | Path] = []
    labels = {name: label for label, name in enumerate(classes)}
    for own in split_files.listed(home, hidden_too=True):
        if split_files.is_hidden(own.name):
            listing.others.append(own)
        elif not own.is_dir():
            split_files.check_link(own)
            (loose if is_split and own.suffix.lower() in _IMAGES else listing.others).append(own)
        elif own.name not in labels:
            raise UsageError(f"{own} is a class that the training split doesn't have.")
        else:
            for path, is_linked in _walk(str(own), seen, listing.others):
                listing.labelled.append((path, labels[own.name]))
                listing.is_linked.append(is_linked)
    if loose:
        raise UsageError(
            f"{home} has images that are in no class's folder: {split_files.named(loose, home)}. "
            "Move them into their classes, or away."
        )
    return listing


def _walk(
    folder: str, seen: dict[str, str], others: list[str | Path], is_linked: bool = False
) -> Iterator[tuple[str, bool]]:
    """The folder's images, and then those of the folders in it. It adds the rest to `others`."""
    if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
        raise UsageError(f"{folder} and {first} are one folder, by a link. Remove the link.")
    try:
        with os.scandir(folder) as listed:
            entries = sorted(listed, key=lambda entry: (entry.is_dir(), entry.name))
    except OSError as error:
        raise UsageError(f"can't read {error.filename}: {error.strerror}.") from None
    for entry in entries:
        if split_files.is_hidden(entry.name):
            others.append(entry.path)
        elif entry.is_dir():
            yield from _walk(entry.path, seen, others, is_linked or entry.is_symlink())
        elif entry.name.lower().endswith(_NOT_IMAGES):
            others.append(entry.path)
        else:
            if entry.is_symlink():
                split_files.check_link(Path(entry.path))
            yield entry.path, is_linked


def _check_all_are_trained_on(
    listings: dict[str, _Listing], home: Path, classes: list[str]
) -> None:
    present = {name: {label for _, label in each.labelled} for name, each in listings.items()}
    for name, labels in present.items():
        for label in sorted(labels - present["train"]):
            raise UsageError(f"{home / classes[label]} has no images, and the split {name!r} has.")
    if len(present["train"]) < 2:
        raise UsageError(f"{home} needs images in the folders of two or more classes.")


def _described(classes: list[str], counts: np.ndarray, outputs: int) -> str:
    total = f"{np.count_nonzero(counts):,} of the model's {outputs:,} classes"
    if len(classes) <= _MOST_CLASSES_SHOWN:
        return f"{total}: " + ", ".join(f"{c} {n:,}" for c, n in zip(classes, counts, strict=True))
    least, most = (f"{counts[n]:,} ({classes[n]})" for n in (counts.argmin(), counts.argmax()))
    return f"{total}, with {least} to {most} images"
