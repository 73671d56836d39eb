"""What it takes to convict, with jurors whose opinions are scripted."""

from itertools import count

import numpy as np
import pytest

from protocol.manifest import Manifest, SentinelConfig
from protocol.messages.sentinel import SKETCH_VALUES, Audit, Opinion, Submit
from protocol.receipts import Receipt, Terms
from protocol.tribunal import Dossier, Tribunal
from tests.support import RUN, identity

ACCUSED, ACCUSER = identity("accused"), identity("accuser").peer_id
SKETCH = np.ones(SKETCH_VALUES, "<f4").tobytes()
NEAR, OFF, FAR = (Opinion(finding="measured", distance=distance, sketch=SKETCH) for distance in (0.1, 1.15, 2.0))
INSIDE, ODD, OUTSIDE = (Opinion(finding="measured", distance=excess) for excess in (0.2, 0.7, 3.0))
WITHHELD = Opinion(finding="withheld")


class Bench:
    """The accused's replicas are auditors, and the accuser's are witnesses."""

    steps = 1000

    def __init__(self, auditors=(), witnesses=(), *, one_volunteer=False, **config):
        self.opinions = {f"auditor-{i}": opinion for i, opinion in enumerate(auditors)}
        self.opinions |= {f"witness-{i}": opinion for i, opinion in enumerate(witnesses)}
        self.one_volunteer, self.numbers = one_volunteer, count()
        self.tribunal = Tribunal(Manifest(sentinel=SentinelConfig(**config)), self, Dossier(), 0)

    def voice(self, peer):
        return peer.split("-")[0] if self.one_volunteer else peer

    def training(self, stage):
        role, party = [("auditor", ACCUSED.peer_id), ("witness", ACCUSER)][stage]
        return [party, *(peer for peer in self.opinions if peer.startswith(role))]

    def has_held(self, peer, stage):
        return True

    def hear(self, times=1, *, check="size", excess=2.0, doubtful=False, number=None, age_steps=0, by=ACCUSER):
        for _ in range(times):
            text = (next(self.numbers) if number is None else number).to_bytes(16)
            terms = Terms(kind="forward", number=0, epoch=0, text=text)
            receipt = Receipt(run=RUN.peer_id, stage=0, to=by, terms=terms, time=0, basis=b"", payload=b"")
            submit = Submit(receipt=ACCUSED.sign(receipt), check=check, excess=excess, doubtful=doubtful)
            hearing = self.tribunal.hear(submit, receipt, b"", age_steps)
            try:
                orders = next(hearing)
                while True:
                    assert all(isinstance(o.message, Audit) == p.startswith("auditor") for p, o in orders)
                    orders = hearing.send([self.opinions[peer] for peer, _ in orders])
            except StopIteration as end:
                verdict = end.value.verdict
        return verdict

    def sentences(self):
        return [sentence and sentence[0] for sentence in map(self.tribunal.sentence, (ACCUSED.peer_id, ACCUSER))]


@pytest.mark.parametrize(
    ("bench", "verdict", "sentences"),
    [
        (Bench([FAR, FAR]), "lied", ["ban", None]),
        (Bench([FAR, FAR], penalty="quarantine"), "lied", ["quarantine", None]),
        (Bench([FAR, FAR, NEAR], [INSIDE]), "lied", ["ban", None]),
        (Bench([OFF, OFF], [ODD, ODD]), "lied", ["ban", None]),
        (Bench([NEAR], [OUTSIDE], audits=False), "upheld", ["ban", None]),
        (Bench([NEAR, NEAR], [INSIDE, INSIDE]), "baseless", [None, "ban"]),
        (Bench([NEAR, NEAR], [OUTSIDE, OUTSIDE]), "cleared", [None, None]),
        (Bench([NEAR, NEAR, FAR], [INSIDE]), "cleared", [None, None]),
        (Bench([FAR], [OUTSIDE, OUTSIDE]), "disputed", [None, None]),
        (Bench([FAR, FAR], one_volunteer=True), "disputed", [None, None]),
        (Bench([], [OUTSIDE, OUTSIDE]), "disputed", [None, None]),
        (Bench([None, None], [None]), "disputed", [None, None]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_a_majority_of_two_or_more_volunteers_convicts(bench, verdict, sentences):
    assert bench.hear(12) == verdict
    assert bench.sentences() == sentences
    assert bench.tribunal.record.is_disputed(ACCUSED.peer_id, SentinelConfig()) == (verdict == "disputed")


def test_one_lie_bans_only_if_it_is_far_out():
    for distance, sentence in [(2.0, None), (6.0, "ban")]:
        bench = Bench(2 * [FAR.model_copy(update={"distance": distance})])
        bench.hear(excess=1000.0)
        assert bench.sentences()[0] == sentence


def test_nothing_is_held_against_a_node_until_every_weight_has_been_averaged_twice():
    bench = Bench([FAR, FAR])
    for bench.steps, sentence in [(41, None), (42, "ban")]:
        assert bench.hear(12) == "lied"
        assert bench.sentences()[0] == sentence


def test_one_accuser_cannot_convict_with_frames_that_it_hoarded():
    bench = Bench([FAR, FAR])
    assert bench.hear(50, age_steps=100) == "lied"
    assert bench.sentences() == [None, None]
    bench.hear(age_steps=100, by=identity("another").peer_id)
    assert bench.sentences()[0] == "ban"


def test_violations_are_forgiven_and_a_microbatch_counts_once():
    bench = Bench([NEAR], [OUTSIDE], audits=False)
    assert bench.hear(20, number=999) == "unheard"
    for _ in range(20):
        bench.hear()
        bench.tribunal.record.forgive(25, 4)
        assert bench.sentences() == [None, None]


def test_a_doubtful_flag_counts_against_nobody_unless_an_audit_bears_it_out():
    for auditors, sentences in [([NEAR, NEAR], [None, None]), ([FAR, FAR], ["ban", None])]:
        bench = Bench(auditors, [INSIDE, INSIDE])
        bench.hear(12, doubtful=True)
        assert bench.sentences() == sentences


def test_work_that_auditors_cannot_fetch_is_never_a_reason_to_ban():
    bench = Bench([WITHHELD, WITHHELD], [OUTSIDE, OUTSIDE])
    assert bench.hear(50) == "withheld"
    assert bench.sentences() == [None, None]
    bench.hear(50, by=identity("another").peer_id)
    assert bench.sentences()[0] == "quarantine"


@pytest.mark.parametrize(("honest", "offset", "sentence"), [(0.05, 0.3, "ban"), (0.05, 0.15, None), (0.2, 0.3, None)])
def test_a_mean_that_is_far_off_by_the_auditors_own_measure_convicts_without_witnesses(honest, offset, sentence):
    centres = [np.full(8, each, "<f4").tobytes() for each in (0, honest)]
    bench = Bench([NEAR.model_copy(update={"offset": offset, "centre": centre}) for centre in centres])
    bench.hear(4, check="sample", excess=0.0)
    assert bench.sentences()[0] == sentence
