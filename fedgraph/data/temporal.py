"""Public data sets of timed edges, read from their publishers' files."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from fedgraph.data.base import sources
from fedgraph.data.preparation import DataSet
from fedgraph.errors import InputError
from fedgraph.graph.graph import Edges, Graph, Nodes
from fedgraph.graph.schema import EDGE, FEATURES, LABEL, NODE, TIME, EdgeType, Target

if TYPE_CHECKING:
    import polars as pl

_RATES = EdgeType("user", "rates", "movie")
_DECADES = np.arange(1940, 2020, 10)


def _find(root: str, folders: tuple[str, ...], names: tuple[str, ...], remedy: str) -> Path:
    """A file that belongs in `root/folders`. `root` may also be one of those folders, or the one above."""
    start = Path(root).expanduser()
    below = ["/".join(folders[i:]) for i in range(len(folders) + 1)]
    for folder in [*below, *(f"*/{tail}" for tail in below)]:
        for name in names:
            if found := sorted(start.glob(str(Path(folder, name)))):
                return found[0]
    raise InputError(f"There is no {start.joinpath(*folders, names[0])}. {remedy}, or set data.root.")


def _read(path: Path, columns: dict[str, type], separator: str = ",") -> "pl.DataFrame":
    """A file of commas has a header, and one of spaces has none."""
    import polars as pl

    try:
        frame = pl.read_csv(path, separator=separator, has_header=separator == ",", infer_schema=False, glob=False)
        if separator != ",":
            frame.columns = list(columns)
        frame = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
        frame = frame.select(pl.col(name).cast(kind) for name, kind in columns.items())
    except (pl.exceptions.PolarsError, OSError) as error:
        problem = str(error).splitlines()[0]
    else:
        if len(frame) and not any(column.has_nulls() for column in frame):
            return frame
        problem = "it is empty or has empty cells"
    raise InputError(f"{path} is not as its publisher wrote it: {problem}. Get it again, or read it with data=tables.")


@sources.register("movielens")
class MovieLens(DataSet):
    """MovieLens (ml-latest-small): users, movies and timed ratings.

    A movie's features are its genres and its year. Users have none.

    Attributes:
        root: The folder that holds `raw/ml-latest-small`.
        label: `rating` makes each edge's rating its label, for regression.
    """

    root: str
    label: Literal["rating"] | None

    def read(self) -> Graph:
        remedy = "Unpack https://files.grouplens.org/datasets/movielens/ml-latest-small.zip in the folder raw"
        folder = _find(self.root, ("raw", "ml-latest-small"), ("ratings.csv",), remedy).parent
        movies = _read(folder / "movies.csv", {"movieId": int, "title": str, "genres": str}).sort("movieId")
        ratings = _read(folder / "ratings.csv", {"userId": int, "movieId": int, "rating": float, "timestamp": float})
        movie_ids = movies["movieId"].to_numpy()
        rated = ratings["movieId"].to_numpy()
        if len(unknown := np.setdiff1d(rated, movie_ids)):
            raise InputError(f"{folder / 'movies.csv'} lacks the rated movie {unknown[0]}. {remedy} again.")
        user_ids, users = np.unique(ratings["userId"].to_numpy(), return_inverse=True)
        edges = Edges(users, np.searchsorted(movie_ids, rated), {TIME: ratings["timestamp"].to_numpy()})
        target = None
        if self.label:
            edges.columns[LABEL] = ratings["rating"].to_numpy().astype(np.float32)[:, None]
            target = Target(node_type="movie", kind="regression", names=("rating",), level="edge", edge_type=_RATES)
        nodes = {"user": Nodes(user_ids), "movie": Nodes(movie_ids, {FEATURES: _movie_features(movies)})}
        return Graph(nodes, {_RATES: edges}, target)


def _movie_features(movies: "pl.DataFrame") -> np.ndarray:
    """The year, scaled; a mark where it is unknown; its decade; and the genres."""
    years = movies["title"].str.extract(r"\((\d{4})[^()]*\)\W*$").cast(float).to_numpy()
    known = ~np.isnan(years)
    lists = movies["genres"].str.split("|")
    decades = (np.searchsorted(_DECADES, years, side="right")[:, None] == np.arange(len(_DECADES) + 1)) & known[:, None]
    genres = [lists.list.contains(genre).to_numpy() for genre in sorted(set(lists.explode()))]
    return np.column_stack([np.where(known, (years - 1995) / 20, 0), ~known, decades, *genres]).astype(np.float32)


@sources.register("collegemsg")
class CollegeMsg(DataSet):
    """SNAP's CollegeMsg: timed messages between students, with no features and no labels.

    Attributes:
        root: The folder that holds `raw/CollegeMsg.txt`, plain or gzipped.
        normalize: Always `none`, since there are no features.
    """

    root: str
    normalize: Literal["none"] = "none"

    def read(self) -> Graph:
        remedy = "Save https://snap.stanford.edu/data/CollegeMsg.txt.gz in that folder"
        path = _find(self.root, ("raw",), ("CollegeMsg.txt", "CollegeMsg.txt.gz"), remedy)
        messages = _read(path, {"source": int, "target": int, "time": float}, " ")
        ids, ends = np.unique(messages["source", "target"].to_numpy().T.ravel(), return_inverse=True)
        sources, targets = ends.reshape(2, -1)
        return Graph({NODE: Nodes(ids)}, {EDGE: Edges(sources, targets, {TIME: messages["time"].to_numpy()})})
