"""How a deferred load differs from an ordinary one. No I/O."""

from stoker.tools.check._answers import Answer, AnswerReader, difference, in_common
from stoker.tools.check._record import Snapshot


def has_differences(plain: Snapshot, deferred: Snapshot) -> bool:
    return bool(differences_due_to_deferring(plain, plain, deferred))


def differences_due_to_deferring(plain: Snapshot, again: Snapshot, deferred: Snapshot) -> list[str]:
    """Whatever differs between two ordinary loads, as uninitialised memory does, is left out."""
    differences = []
    for name in plain.tensors.keys() ^ deferred.tensors.keys():
        if (name in plain.tensors) == (name in again.tensors):
            differences.append(f"{name} is {'missing' if name in plain.tensors else 'extra'}")
    for name in plain.tensors.keys() & deferred.tensors.keys():
        usual, found = plain.tensors[name], deferred.tensors[name]
        steady = [key for key in usual if usual[key] == again.tensors.get(name, {}).get(key)]
        if key := next((key for key in steady if found.get(key) != usual[key]), None):
            detail = "" if key == "values" else f": {found.get(key)}, not {usual[key]}"
            differences.append(f"{name} differs in its {key}{detail}")
    differences.sort()
    usual_answer = in_common(_answer(plain), _answer(again))
    if change := difference(usual_answer, _answer(deferred)):
        differences.append(f"the answer differs: {change}")
    return differences


def _answer(snapshot: Snapshot) -> Answer:
    reader = AnswerReader()
    reader.add(snapshot.answer)
    return reader.answer()
