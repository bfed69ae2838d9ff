"""Writes the params of models as text in which each value stands once.

A model's text has only what differs from the defaults of the classes in it. A class's text has only
what differs from its base class. So a changed default is one changed line in review.
"""

from lingo import datasets, model_registry
from lingo.core.params import keys, trees, values

ABSENT = object()


def ClassOf(value):
    return value.cls if trees.IsParams(value) and "cls" in value else None


def Differences(value, reference, key, classes):
    """Yields a line for each leaf that `reference` lacks. Adds the classes named to `classes`."""
    if trees.IsParams(value):
        cls = ClassOf(value)
        if cls is not ClassOf(reference):
            yield f"{keys.Join(key, 'cls')} : {values.Format(cls)}"
            reference = cls.Params() if cls else ABSENT
            classes.add(cls)
        yield from FieldDifferences(value, reference, key, classes)
    elif trees.HoldsParams(value):
        if value != reference:
            for part, item in keys.Items(value):
                yield from Differences(item, ABSENT, keys.Join(key, part), classes)
    elif (
        reference is ABSENT
        or trees.HoldsParams(reference)
        or values.Format(value) != values.Format(reference)
    ):
        yield f"{key} : {values.Format(value)}"


def FieldDifferences(params, reference, key, classes):
    own = dict(params.IterParams())
    theirs = dict(reference.IterParams()) if trees.IsParams(reference) else {}
    for name in sorted((own | theirs).keys() - {"cls"}):
        inner_key = keys.Join(key, name)
        if name in own:
            yield from Differences(own[name], theirs.get(name, ABSENT), inner_key, classes)
        else:
            yield f"{inner_key} is deleted"


def Section(title, lines):
    return "".join(f"{line}\n" for line in [f"[{title}]", *lines])


def ModelText(name, classes):
    """The model with its Train set, and then how each other set's input differs from Train's."""
    train = model_registry.GetParams(name, "Train")
    sections = [Section("Train", Differences(train, ABSENT, "", classes))]
    for dataset in datasets.GetDatasets(model_registry.GetClass(name)):
        if dataset != "Train":
            other = model_registry.GetParams(name, dataset).input
            sections.append(Section(dataset, Differences(other, train.input, "input", classes)))
    return "\n".join(sections)


def DefaultsText(classes):
    """The defaults of these classes, of their bases, and of the classes within them."""
    classes, sections = set(classes), {}
    while pending := classes - sections.keys() - {None}:
        for cls in pending:
            base = next((base for base in cls.__mro__[1:] if hasattr(base, "Params")), None)
            classes.add(base)
            inherited = base.Params() if base else ABSENT
            title = f"{cls.__name__}({base.__name__})" if base else cls.__name__
            sections[cls] = Section(title, FieldDifferences(cls.Params(), inherited, "", classes))
    return "\n".join(sorted(sections.values()))


def Texts(names):
    """Maps a file's name to its text: one file for each model, and one for the defaults."""
    classes = set()
    texts = {f"{name}.txt": ModelText(name, classes) for name in names}
    return texts | {"defaults.txt": DefaultsText(classes)}
