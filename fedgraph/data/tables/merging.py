"""One schema from the drafts of owners who cannot see each other's tables."""

from dataclasses import replace

from fedgraph.data.tables.layout import fold
from fedgraph.data.tables.schema import Feature, TableSchema
from fedgraph.errors import InputError
from fedgraph.graph.partition import in_name_order


def _disagreement(what: str, ours: object, theirs: object, setting: str) -> InputError:
    return InputError(f"The drafts disagree on {what}: {ours} and {theirs}. Draft them again with the same {setting}.")


def _feature(ours: Feature, theirs: Feature) -> Feature:
    if (ours.type, ours.separator) != (theirs.type, theirs.separator):
        raise _disagreement(f"the type of {ours.column}", ours.type, theirs.type, "data.types")
    values = in_name_order({*ours.values, *theirs.values})
    merged = replace(ours, values=values, missing=ours.missing or theirs.missing)
    return merged if (ours.mean, ours.scale) == (theirs.mean, theirs.scale) else replace(merged, mean=None, scale=None)


def merge_schemas(ours: TableSchema, theirs: TableSchema) -> TableSchema:
    """Categories, tokens and classes are united. Column names, shares and time cuts are the first draft's."""
    others = {fold(feature.column): feature for feature in theirs.features}
    if odd := sorted({fold(feature.column) for feature in ours.features} ^ others.keys()):
        raise InputError(f"Only some drafts have the feature {odd[0]}. Draft them again with the same data.features.")
    for name in ("directed", "ids"):
        if getattr(ours, name) != getattr(theirs, name):
            raise _disagreement(name, getattr(ours, name), getattr(theirs, name), f"data.{name}")
    label = ours.label
    first, second = ((one.kind, one.separator) if one else ("none", None) for one in (label, theirs.label))
    if first != second:
        raise _disagreement("the label", first[0], second[0], "data.label_kind")
    if label and theirs.label and (label.kind == "class" or label.separator):
        label = replace(label, names=in_name_order({*label.names, *theirs.label.names}))
    features = tuple(_feature(feature, others[fold(feature.column)]) for feature in ours.features)
    return replace(ours, label=label, features=features, nulls=tuple(dict.fromkeys(ours.nulls + theirs.nulls)))
