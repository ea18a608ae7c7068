"""The catalog of an input: of an object, of a path by the format that it holds, or of several as one."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from daskkm.errors import InputError
from daskkm.files.connections import SMALL_REQUESTS
from daskkm.files.damage import one_line
from daskkm.files.failures import for_each, with_retries
from daskkm.files.locations import Location
from daskkm.files.shards import FileList, FileSet, is_hidden, natural_order
from daskkm.inputs.catalog import Catalog, Hints, Rows, Use
from daskkm.inputs.choice import Choice
from daskkm.inputs.formats import FORMATS, Format, describe_object, format_by_name, rank_of
from daskkm.inputs.messages import check_known, listed
from daskkm.inputs.sources.base import total_absent
from daskkm.inputs.sources.shards import StackedSource

_WILDCARD = re.compile(r"[*?\[]")
_CONTAINER = re.compile(r"\.(h5|hdf5?|h5ad|he5|nc4?|loom)$", re.I)  # remote files that a path may lead into

Result = TypeVar("Result")


class _Found(NamedTuple):
    format: Format
    place: FileSet | Location  # a folder, for a format that has marks
    inner: str = ""


def is_path(data: object) -> bool:
    return isinstance(data, str | os.PathLike | Location)


def with_catalog(
    data: Any, hints: Hints, storage_options: Mapping[str, Any] | None, use: Callable[[Catalog], Result]
) -> Result:
    """What ``use`` makes of the input's catalog. Both are tried again if a read fails."""
    paths = data if isinstance(data, list | tuple) else [data]
    if not paths or not all(map(is_path, paths)):
        return use(describe_object(data, hints))
    locations = [Location(each, storage_options) for each in paths]
    try:
        return with_retries(lambda: use(_describe_paths(locations, hints)))
    except OSError as error:
        reason = one_line(error).removeprefix(f"{locations[0]}: ")
        raise InputError(f"cannot read {locations[0]}: {reason}") from None


def path_exists(location: Location) -> bool:
    """Whether this is a path at all, to tell it from a mistyped name."""
    return not location.is_local or location.exists() or bool(_split_glob(location) or _file_above(location))


def _describe_paths(locations: Sequence[Location], hints: Hints) -> Catalog:
    """Several paths are shards, in the order given."""
    locations = [each for each in locations if not _is_marker(each.name)] or locations
    found = for_each(_identify, locations, 1 if locations[0].is_local else SMALL_REQUESTS)
    first = found[0]
    for other in found:
        if other.format.title != first.format.title:
            raise InputError(
                f"{first.place} and {other.place} are in different formats, so they are no shards; "
                "put quotes round a glob that follows a flag"
            )
    sets = [each.place for each in found if isinstance(each.place, FileSet)]
    if first.format.joins_files and len(sets) == len(found):
        return _describe(first._replace(place=FileList(sets) if sets[1:] else sets[0]), hints)
    parts: list[Catalog] = []
    for each in found:
        files = each.place if isinstance(each.place, FileSet) and not each.place.is_one_file else ()
        places: list[FileSet | Location] = [FileSet(files[at]) for at in range(len(files))]
        parts += [_describe(each._replace(place=place), hints) for place in places or [each.place]]
    subject = f"{first.place} and {len(found) - 1} more" if found[1:] else str(first.place)
    return _StackedCatalog(subject, parts) if parts[1:] else parts[0]


def _describe(found: _Found, hints: Hints) -> Catalog:
    catalog = found.format.load().describe(found.place, hints._replace(inner=found.inner))
    own = found.place.locations if isinstance(found.place, FileSet) else (found.place,)
    catalog.locations = catalog.locations or own
    return catalog


def _is_marker(name: str) -> bool:
    """A glob that was expanded elsewhere has such files as _SUCCESS, and macOS's ._x.csv beside x.csv."""
    return is_hidden(name) and (format_by_name(name) is None or name.startswith("._"))


def check_same_order(own: Sequence[Location], beside: Sequence[Location], what: str) -> None:
    """Shards are paired by position, so two sets of them must be sorted alike. A shell puts 10 before 2."""

    def moves(paths: Sequence[Location]) -> list[tuple[int, int]]:
        order = sorted(range(len(paths)), key=lambda at: natural_order(str(paths[at])))
        return [(place, at) for place, at in enumerate(order) if place != at]

    if moves(own) != moves(beside) and all(
        len(paths) > 1 or (paths and not paths[0].if_present(Location.stat)) for paths in (own, beside)
    ):
        raise InputError(
            f"the files of the input and of its {what} are not in the same order, so their rows would not "
            "match; give each as a folder or as a glob in quotes, or list both in the same order"
        )


def _identify(location: Location) -> _Found:
    if location.is_http:
        # A web server may answer for a folder with a page or a refusal, so Zarr is looked for first.
        if file := _file_above(location):
            return _inside(file, location)
        is_file = format_by_name(location.name) or _CONTAINER.search(location.name)
        if not is_file and (kind := _marked(location, FORMATS[:1])):
            return _Found(kind, location)
    elif not location.is_local and "*" in location.name and (glob := _split_glob(location)):
        return _shards(location, FileSet(*glob, rank_of))
    if location.if_present(Location.stat):
        return _shards(location, FileSet(location))
    if not location.is_http and (kind := _marked(location, FORMATS[:1]) or _marked(location, FORMATS[1:])):
        return _Found(kind, location)
    if location.exists():
        return _shards(location, FileSet(location, "**", rank_of))
    if file := _file_above(location):
        return _inside(file, location)
    if glob := _split_glob(location):
        return _shards(location, FileSet(*glob, rank_of))
    raise InputError(f"{location} does not exist")


def _marked(folder: Location, formats: Sequence[Format]) -> Format | None:
    def holds(names: str) -> bool:
        return all((folder / name).if_present(Location.exists) for name in names.split())

    marks = {mark: each for each in formats for mark in each.marks}
    found = for_each(holds, list(marks), 1 if folder.is_local else len(marks))
    return next(itertools.compress(marks.values(), found), None)


def _shards(location: Location, files: FileSet) -> _Found:
    kinds = {each.title: each for key in files.keys if (each := format_by_name(key or location.name))}
    if len(kinds) > 1:
        titles = " and ".join(sorted(kinds))
        raise InputError(f"{files} holds both {titles} files; choose with a glob, such as *.parquet")
    if kind := next(iter(kinds.values()), None) or _by_signature(files):
        return _Found(kind, files)
    files.refuse_tables()
    if files.is_one_file:
        problem = f"{location} is in no format that is read"
    elif names := location.names():
        problem = f"{location} holds {listed(names)}, and none of the formats that are read"
    else:
        problem = f"{location} stands for no file in a format that is read"
    raise InputError(f"{problem}: {'; '.join(dict.fromkeys(each.title for each in FORMATS if each.title))}")


def _by_signature(files: FileSet) -> Format | None:
    head = files[0].fetch("", 0, 8).tobytes() if files and files.sizes[0] else b""
    return next((each for each in FORMATS if head.startswith(each.signatures)), None)


def _inside(file: Location, location: Location) -> _Found:
    below = itertools.takewhile(lambda each: each.path != file.path, (location, *location.ancestors()))
    kind = format_by_name(file.name) or _by_signature(FileSet(file))
    if kind is None or kind.joins_files:
        raise InputError(f"{location} does not exist: {file} is a file with no arrays by name")
    return _Found(kind, FileSet(file), "/".join(reversed([each.name for each in below])))


def _file_above(location: Location) -> Location | None:
    """The file that a path such as ``x.h5/group/name`` leads into."""
    above = (each for each in location.ancestors() if each.is_local or _CONTAINER.search(each.name))
    return next((each for each in above if each.if_present(Location.stat)), None)


def _split_glob(location: Location) -> tuple[Location, str] | None:
    """The folder and the pattern below it. A folder that exists is no pattern, whatever its name holds."""
    if location.is_http:
        return None
    below: list[str] = []
    found = None
    for each in (location, *location.ancestors()):
        below.insert(0, each.name)
        if _WILDCARD.search(each.name):
            if each.exists():
                break
            found = each.parent, "/".join(below)
    return found


class _StackedCatalog(Catalog):
    """Inputs that are opened one by one, such as an HDF5 file for each slide. The first gives the fields."""

    def __init__(self, subject: str, parts: Sequence[Catalog]) -> None:
        first, self._parts = parts[0], parts
        fields = {name: each for own in (*first.tables, first) for name, each in own.fields.items()}
        super().__init__(subject, fields, first.kind, first.default, first.default_ids, first.pinned)
        self.locations = tuple(location for part in parts for location in part.locations)

    def _owners(self, *names: str) -> Iterator[Catalog]:
        for part in self._parts:
            check_known(names, (*part.fields, *part.names), "field", part.subject)
            yield part.owner(names[0])

    def _stack(self, parts: Sequence[Rows], exact: bool = False) -> Rows:
        values = StackedSource([part.subject for part in self._parts], [part.values for part in parts], exact)
        absent = total_absent(part.absent for part in parts)
        return replace(parts[0], values=values, description=self.subject, absent=absent, cube=None)

    def open_features(self, choice: Choice) -> Rows:
        first, *others = parts = [part.open_features(choice) for part in self._owners(*choice.features)]
        if first.cube is not None and len(first.cube.dims) > 1:
            raise InputError(f"{self.subject} is several cubes; name one, or use xarray.open_mfdataset")
        for other in others:
            for what in ("feature_names", "feature_coords", "nodata"):
                if getattr(other, what) != getattr(first, what):
                    raise InputError(f"{other.description} and {first.description} differ in their {what}")
        return self._stack(parts)

    def open_per_row(self, name: str, use: Use, choice: Choice) -> Rows:
        parts = [part.open_per_row(name, use, choice) for part in self._owners(name)]
        return self._stack(parts, exact=use != "weights")
