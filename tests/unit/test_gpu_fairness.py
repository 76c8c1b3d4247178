"""The turn rule against a simulated card, with seeded jobs, bids and sampling."""

import random
from collections import Counter

import pytest

from standins.silicon import Silicon
from tycoon_core.money import HOUR_S
from tycoon_hostagent.gpu.turns import TURN_S, Player, Turns, Unplaced

STEP_S = 0.05
BID = 1e6 * HOUR_S
seeds = pytest.mark.parametrize("seed", range(8))


class Table:
    """Jobs have a duty, and a queue that runs on while they are paused."""

    def __init__(self, seed, *, lumpy=False, blind=False):
        self.random, self.blind = random.Random(seed), blind
        self.card = Silicon(0.0, self.random.choice([1 / 6, 0.2, 0.25]), lumpy, seed)
        self.turns, self.duty, self.queue_s = Turns(), {}, {}
        self.players = self.turns.players
        self.paid, self.paused_s = Counter(), Counter()

    def add(self, name, bid, duty=1.0, queue_s=0.06):
        self.players[name], self.duty[name], self.queue_s[name] = Player(bid * BID), duty, queue_s

    def play(self, seconds):
        """Each job's part of the card meanwhile. `paid` and `paused_s` start again."""
        card, began, before = self.card, self.card.now, self.card.ran_s.copy()
        self.paid, self.paused_s = Counter(), Counter()
        while card.now < began + seconds:
            self.turns.decide(card.now)
            step_s = STEP_S * self.random.uniform(1, 1.2)
            for name, player in self.players.items():
                self.paid[name] += player.bill.collect() / 1e6
                if player.paused:
                    self.paused_s[name] += step_s
                elif duty := self.duty[name]:
                    card.launch(name, self.queue_s[name] if duty == 1 else duty * step_s, self.queue_s[name])
            card.advance(card.now + step_s)
            while card.samples:
                at, parts = card.samples.popleft()
                busy = sum(parts.values())
                used, unplaced = ({}, Unplaced(busy, len(parts))) if self.blind else (parts, Unplaced())
                self.turns.observe(at, busy, used, unplaced)
        return [(card.ran_s[name] - before[name]) / (card.now - began) for name in self.players]


@seeds
@pytest.mark.parametrize("sampling", [{}, {"lumpy": True}, {"blind": True}], ids=["exact", "lumpy", "blind"])
def test_busy_jobs_get_and_pay_for_shares_in_proportion_to_their_bids(seed, sampling):
    table = Table(seed, **sampling)
    bids = [table.random.uniform(1, 8) for _ in range(table.random.randint(2, 4))]
    for name, bid in enumerate(bids):
        table.add(name, bid)
    table.play(5)
    shares = table.play(60)
    assert shares == pytest.approx([bid / sum(bids) for bid in bids], abs=0.03)
    assert sum(shares) > 0.98
    assert all(0.85 * bid <= table.paid[name] / 60 <= 1.03 * bid for name, bid in enumerate(bids))


@seeds
@pytest.mark.parametrize("lumpy", [False, True])
def test_kernels_queued_before_a_pause_are_paid_back(seed, lumpy):
    table = Table(seed, lumpy=lumpy)
    table.add("deep", 1, queue_s=table.random.uniform(0.3, 2))
    table.add("other", 3, queue_s=table.random.choice([0.06, 1.5]))
    table.play(5)
    assert table.play(120) == pytest.approx([0.25, 0.75], abs=0.03)


@seeds
def test_raised_bid_gets_the_card_within_a_few_short_turns(seed):
    table = Table(seed)
    table.add("a", 1)
    table.add("b", 50)
    table.play(table.random.uniform(5, 30))
    table.players["a"].bid = 2500 * BID
    assert table.play(12 * TURN_S)[0] > 0.75


@seeds
def test_zero_bid_gets_only_leftovers_and_pays_nothing(seed):
    table = Table(seed)
    table.add("paying", 1)
    table.add("broke", 0)
    table.play(3)
    assert table.play(20)[1] < 0.02
    table.duty["paying"] = 0
    assert table.play(10)[1] > 0.9
    assert table.paid["broke"] == 0


@seeds
def test_sleep_earns_no_credit_and_waking_is_noticed(seed):
    table = Table(seed, lumpy=True)
    table.add("sleeper", 3, duty=0)
    table.add("worker", 1)
    assert table.play(30)[1] > 0.99
    assert not table.paused_s
    assert table.paid.total() == 0
    table.duty["sleeper"] = 1
    assert table.play(10) == pytest.approx([0.72, 0.28], abs=0.08)


@seeds
def test_idle_job_is_found_out_and_noticed_again_when_processes_cannot_be_placed(seed):
    table = Table(seed, blind=True)
    table.add("sleeper", 3, duty=0)
    table.add("worker", 1)
    table.play(8)
    assert table.play(20)[1] > 0.99
    assert table.paid.total() == 0
    table.duty["sleeper"] = 1
    assert table.play(15) == pytest.approx([0.75, 0.25], abs=0.06)


@seeds
def test_jobs_with_gaps_overlap_rather_than_leave_the_card_idle(seed):
    table = Table(seed)
    table.add("a", 1, duty=0.6)
    table.add("b", 3, duty=0.6)
    table.play(5)
    shares = table.play(30)
    assert sum(shares) > 0.8
    assert shares[0] / sum(shares) == pytest.approx(0.4, abs=0.04)


@seeds
def test_light_job_runs_beside_a_heavy_one(seed):
    table = Table(seed)
    table.add("light", 5, duty := table.random.uniform(0.05, 0.25))
    table.add("heavy", 1)
    table.play(5)
    assert table.play(20) == pytest.approx([duty, 1 - duty], abs=0.02)
    assert not table.paused_s


@seeds
def test_whatever_happens_nobody_overpays_or_waits_for_an_empty_card(seed):
    table, spent, offered = Table(seed, lumpy=True), Counter(), Counter()
    for _ in range(150):
        name = table.random.randrange(5)
        if name not in table.players:
            table.add(name, 1, queue_s=table.random.choice([0.06, 1]))
        elif table.random.random() < 0.2:
            del table.players[name]
        else:
            table.duty[name] = table.random.choice([0, 0.1, 0.4, 0.7, 1])
            table.players[name].bid = table.random.choice([0, 0.01, 1, 3, 1000]) * BID
            table.players[name].pausable = table.random.random() < 0.9
        began, players = table.card.now, table.players
        table.play(table.random.uniform(0.05, 1.5))
        table.turns.decide(table.card.now)
        spent.update(table.paid)
        offered.update({name: p.bid / BID * (table.card.now - began) for name, p in players.items()})
        assert all(spent[name] <= offered[name] + 1e-6 for name in spent)
        assert sum(player.share for player in players.values()) <= 1 + 1e-6
        for player in (player for player in players.values() if player.paused):
            assert player.pausable
            assert player.demand
            assert sum(other.demand for other in players.values() if not other.paused) >= 0.5
