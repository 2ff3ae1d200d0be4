"""Where the claims on a call are kept, and in which turn. Nothing here changes a loop."""

from .answers import FindTree, find_loop
from .claims import LimitedCall, Turn, conversation_key, turn_holders
from .facts import Fact, TurnBegan
from .reference import LoopRef

_DETECTED = "from step "


def places_of(find: FindTree, ref: LoopRef, call: LimitedCall) -> list[tuple[LoopRef, LimitedCall]]:
    """The loop that keeps the claims of a call made in `ref`, and then its conversation, if it has one."""
    holders = turn_holders(ref)
    run, keeper = holders[0], _keeper(holders[0])
    loops = [loop for each in holders if (loop := find_loop(find, each))]
    turn = next(filter(None, (loop.limited_calls.told or loop.limited_calls.seen for loop in loops)), Turn())
    named = (loop.identity.conversation_id for loop in loops)
    conversation = turn.conversation or call.conversation or next(filter(None, named), None)
    call = call._replace(conversation=conversation and conversation_key(conversation))
    marked = next(filter(None, (loop.turn for loop in loops)), None)
    label = turn.label + (marked or "") if marked is None or marked.startswith(_DETECTED) else marked
    # A loop that makes model calls of its own supervises the agents in it.
    has_turns = keeper is not run and not ((outer := find_loop(find, keeper)) and outer.own_steps)
    places = [(keeper, call._replace(turn=label if has_turns else marked))]
    if call.conversation:
        places.append((conversation_loop(call.conversation, ref), call._replace(turn=label)))
    return places


def offered_places(find: FindTree, ref: LoopRef, call: LimitedCall) -> list[tuple[LoopRef, LimitedCall]]:
    """Those in which a wrapped client has claimed this call in a turn that is not over, if it has."""
    conversation = call.conversation or stand_in_conversation(find, ref)
    tree = find(conversation_key(conversation))
    offer = tree.root.limited_calls.offers.get(call.key) if tree else None
    if tree is None or offer is None or (turn := find(offer.loop_id)) is None:
        return []
    places = places_of(find, turn.root.ref, call._replace(key=offer.key, conversation=conversation))
    if turn.root.is_open:
        return places
    # A claim would open the turn's own loop again.
    return places[1:] if places[-1][1].turn == tree.root.limited_calls.latest_turn else []


def stand_in_conversation(find: FindTree, ref: LoopRef) -> str:
    """A wrapped client's retried turn is a new loop, so without a conversation the loop around keeps its claims."""
    around = next(each for each in ref.outwards() if each.kind != "agent")
    loop = find_loop(find, around)
    return f"{around.address} {loop.resets if loop else 0}"


def turn_facts(find: FindTree, ref: LoopRef, now_ns: int, turn: Turn, *, is_told: bool = False) -> list[Fact]:
    """What to record, each by itself, when a loop shows its turn. Only the first word of each kind counts."""
    loop, run = find_loop(find, ref), turn_holders(ref)[0]
    if loop and (loop.limited_calls.told or (loop.limited_calls.seen and not is_told)):
        return []
    if not turn.label and run.kind == "agent" and (keeper := find_loop(find, _keeper(run))):
        turn = turn._replace(label=keeper.limited_calls.latest_turn or "")  # it has taken over from another agent
    facts: list[Fact] = [TurnBegan(ref, now_ns, turn=turn, source="hook" if is_told else "spans")]
    if turn.label and not (ref is not run and ref.outer and ref.outer.kind == "agent"):
        others = [_keeper(run)] if run.kind == "agent" else []
        others += [conversation_loop(conversation_key(turn.conversation), ref)] if turn.conversation else []
        facts += [TurnBegan(each, now_ns, turn=turn, source="inner loop") for each in others]
    return facts


def conversations_in(find: FindTree, ref: LoopRef, callers: str | None) -> set[str]:
    """The keys of the caller's conversation, and of those that this loop, or one inside it, has worked on."""
    tree = find(ref.key)
    loops = tree.within(ref) if tree else []
    turns = filter(None, (loop.limited_calls.told or loop.limited_calls.seen for loop in loops))
    return {conversation_key(each) for each in (callers, *(turn.conversation for turn in turns)) if each}


def conversation_loop(key: str, asker: LoopRef) -> LoopRef:
    return LoopRef.of_tree(key, asker.policy, asker.started_ns)


def _keeper(run: LoopRef) -> LoopRef:
    """Agents side by side may work on one turn, after a hand-over or a retry."""
    return run.outer if run.kind == "agent" and run.outer else run
