"""Makes the store save and load each tree after every change, as a store outside the process would."""

from otel_loopguard._core.loops.encoding import TreeText, load_tree, save_tree
from otel_loopguard._core.loops.tree import LoopTree
from otel_loopguard._processor import default_processor


def save_after_each_change(monkeypatch):
    """Returns a list that gets each saved value."""
    apply, saved = LoopTree.apply, []

    def apply_and_reload(tree, facts):
        events = apply(tree, facts)
        saved.append(save_tree(tree))
        loaded = load_tree(saved[-1], default_processor().policy)
        TreeText(tree).add_to(loaded)
        for name in tree.__struct_fields__:
            setattr(tree, name, getattr(loaded, name))
        return events

    monkeypatch.setattr(LoopTree, "apply", apply_and_reload)
    return saved
