"""Turns a source's labels into the recipe's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchwell.wire.batch import Array
from batchwell.wire.errors import BadSample, InvalidInput
from batchwell_service.base.options import suggest
from batchwell_service.base.spelling import composed

LEFT_OUT = -1


class Classes:
    def __init__(self, facts: Mapping[str, Any], given: Sequence[str] | None, is_mix: bool) -> None:
        """`facts` are the source's, and `given` is the option `classes`."""
        own = list(facts.get("classes", ()))
        ids = facts.get("category_ids", range(len(own)))
        if not own:
            raise InvalidInput("the source names no classes; give 'classes' in its set_facts()")
        if not given and (doubt := facts.get("objections", {}).get("classes")):
            raise InvalidInput(
                f"{doubt}; give the recipe of each split the same 'classes', the names in order"
            )
        self.names, self.category_ids, labels = own, list(ids), list(range(len(own)))
        self._is_mix, self._lacked = is_mix, list[str]()
        if given:
            places = {composed(name): place for place, name in enumerate(given)}
            labels = [places.get(composed(name), LEFT_OUT) for name in own]
            if max(labels) == LEFT_OUT:
                hint = suggest(given[0], own)
                raise InvalidInput(
                    f"the source has none of 'classes', such as {given[0]!r}; {hint}"
                )
            # Roboflow lists an unused parent first, under its child's name, so the last one counts.
            by_label = dict(zip(labels, ids, strict=True))
            self.names, self.category_ids = list(given), list(map(by_label.get, range(len(given))))
            self._lacked = [name for label, name in enumerate(given) if label not in by_label]
        self._labels = np.array([*labels, LEFT_OUT], np.int64)

    def labels(self, theirs: Any) -> Array:
        """A mix numbers the classes that its own list lacks after those that it has."""
        theirs, count = np.asarray(theirs, np.int64), len(self._labels) - 1
        if len(theirs) and (theirs.min() < 0 or (theirs.max() >= count and not self._is_mix)):
            raise BadSample(f"its labels should lie from 0 to {count - 1}")
        labels: Array = self._labels[np.minimum(theirs, count)]
        return labels

    def notices(self, counts: Mapping[str, int]) -> list[str]:
        """`counts` has the number of the source's objects for each name."""
        known = set(map(composed, self.names))
        others = [f"{name} ({n})" for name, n in counts.items() if composed(name) not in known]
        cases = {
            "objects whose class is not in 'classes' are left out": others,
            "'classes' has names that the source lacks": self._lacked,
        }
        return [
            f"{what}: {', '.join(names[:10])}{', ...' * (len(names) > 10)}"
            for what, names in cases.items()
            if names
        ]
