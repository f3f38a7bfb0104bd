"""Attempts with missing, restarted, replaying and forging parties."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.sites import create_identities
from tests.support.federation import DIRECTORY, build_change, create_agreement, create_trained_federation
from tests.support.weights import MODEL_CONFIG
from trailcast.errors import UsageError
from trailcast.fed_agg.federation.agreement import DirectoryEntry
from trailcast.fed_agg.federation.identity import Identity
from trailcast.fed_agg.federation.protocol import InvalidMessageError, Message, Phase, sign_message
from trailcast.fed_agg.messages import Model


@pytest.fixture
def federation():
    """Sites a, b and c have unsent changes, to p1 at a only. Site d has none."""
    federation = create_trained_federation("abcd")
    federation.sites["a"].train_round(0.3, p1=0.5)
    for name in "bc":
        federation.sites[name].train_round(0.0)
    return federation


BEFORE_SUM, AFTER_SUM = {"dense_value": 0.1, "p0": 0.1}, {"dense_value": 0.2, "p0": 0.1, "p1": 0.5}


def test_site_that_misses_join_keeps_its_change(federation):
    assert federation.run_attempt(absent="a") == "summed"
    assert federation.values == BEFORE_SUM
    federation.run_attempt()
    assert federation.values == AFTER_SUM | {"dense_value": 0.4}


def test_hub_and_sites_reject_roster_under_three(federation):
    assert federation.run_attempt(absent="cd") == "too-few-sites"
    message = federation.run_until(Phase.OPEN)
    joins = federation.deliver_message(message)
    payload = msgspec.msgpack.encode([joins["a"], joins["b"], joins["b"]])
    roster = sign_message(federation.identities["hub"], message.attempt_id, Phase.ROSTER, payload)
    with pytest.raises(InvalidMessageError, match="2 sites, expected at least 3"):
        federation.deliver_message(roster, "a")


def test_missing_upload_aborts_without_reveal_and_retry_uses_new_keys(federation):
    federation.messages.clear()
    uploads = federation.deliver_message(federation.run_until(Phase.ROSTER))
    late_upload = uploads.pop("b")
    federation.submit_responses(uploads)
    assert federation.run_attempt() == "aborted"
    assert Phase.REVEAL not in {message.phase for message in federation.messages}
    roster = federation.run_until(Phase.ROSTER)
    with pytest.raises(InvalidMessageError, match="late or replayed"):
        federation.submit_responses({"b": late_upload})
    federation.submit_responses(federation.deliver_message(roster))
    assert federation.run_attempt() == "summed"
    assert federation.values == AFTER_SUM
    assert len({message.payload for message in federation.messages if message.phase == Phase.JOIN}) == 8


@pytest.mark.parametrize("missing_site", "ab")
def test_missing_reveal_voids_changes_and_counts_for_good(federation, missing_site):
    federation.sites["a"].set_visitors(p3=3)
    commit = federation.run_until(Phase.COMMIT)
    federation.submit_responses(federation.deliver_message(commit, set("abcd") - {missing_site}))
    assert [federation.run_attempt(), federation.run_attempt()] == ["void", "summed"]
    assert federation.values == BEFORE_SUM
    assert federation.hub.state.visitor_totals[3] == 0


def test_site_that_stalls_twice_is_suspended_for_three_attempts(federation):
    for _ in range(2):
        federation.submit_responses(federation.deliver_message(federation.run_until(Phase.ROSTER), "bcd"))
        assert federation.run_attempt() == "aborted"
    for _ in range(3):
        joins = federation.deliver_message(federation.run_until(Phase.OPEN))
        with pytest.raises(InvalidMessageError, match="not part of the attempt"):
            federation.submit_responses({"a": joins.pop("a")})
        federation.submit_responses(joins)
        assert federation.run_attempt() == "summed"
    federation.run_attempt()
    assert federation.values["p1"] == 0.5


def test_site_restored_from_backup_does_not_resend(federation):
    site = federation.sites["a"]
    site.set_visitors(p3=3)
    state, model = site.site.state, site.aggregator.served
    federation.run_attempt()
    site.aggregator.served = model
    site.restart_site(state)
    federation.run_attempt()
    assert federation.values == site.values == AFTER_SUM
    assert federation.hub.state.visitor_totals[3] == 3


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.sampled_from(["step"] * 6 + ["lose response", "lose message", "site", "hub"]), max_size=25))
def test_no_change_enters_two_decodable_sums(steps):
    """A sum is decodable once all seeds were sent, even if one is lost, so the change must be spent by then."""
    federation = create_trained_federation()
    site, spent_sequences = federation.sites["a"], []
    site.train_round(p1=0.5)
    site.set_visitors(p3=1)
    for step in steps:
        if step == "site":
            site.restart_site()
        elif step == "hub":
            federation.restart_hub()
        else:
            responses = federation.deliver_message(federation.advance_hub(), "bc" if step == "lose message" else "abc")
            if (response := responses.get("a")) and response.phase == Phase.REVEAL:
                spent_sequences.append(site.site.state.header.spent_sequence)
                assert site.site.state.reported_counts[3] == 1
                assert not site.site.state.compute_unsent_change(site.aggregator.served.weights).tables
            if step == "lose response":
                responses.pop("a", None)
            for name, response in responses.items():
                try:
                    federation.submit_responses({name: response})
                except InvalidMessageError:
                    assert (name, response.phase) == ("a", Phase.JOIN)  # It is suspended.
    assert spent_sequences == sorted(set(spent_sequences))
    assert (federation.values.get("p1", 0), federation.hub.state.visitor_totals[3]) in {(0, 0), (0.5, 1)}


def test_replayed_hub_messages_get_no_response(federation):
    federation.messages.clear()
    old_model = federation.aggregator.served
    federation.run_attempt()
    site = federation.sites["a"]
    opening, roster, commit, _ = (message for message in federation.messages if message.sender == "hub")
    for _ in range(2):
        with pytest.raises(InvalidMessageError, match="replayed"):
            site.receive_message(opening, old_model)
        assert site.receive_message(roster, old_model) is site.receive_message(commit, old_model) is None
        site.restart_site()


def test_keys_mask_one_vector_only(federation):
    roster = federation.run_until(Phase.ROSTER)
    assert federation.deliver_message(roster, "a")
    with pytest.raises(InvalidMessageError, match="repeated"):
        federation.deliver_message(roster, "a")


def test_hub_rejects_forged_altered_and_repeated_messages(federation):
    uploads = federation.deliver_message(federation.run_until(Phase.ROSTER))
    upload, identities = uploads["a"], federation.identities
    foreign_keys = create_identities(["a"])
    other_federation = Identity("a", identities["a"].private_key, foreign_keys["a"].trusted_keys)
    invalid_messages = {
        "signature": [
            replace(upload, payload=uploads["b"].payload),
            replace(upload, phase=Phase.REVEAL),
            replace(uploads["b"], sender="a"),
            sign_message(foreign_keys["a"], upload.attempt_id, upload.phase, upload.payload),
            sign_message(other_federation, upload.attempt_id, upload.phase, upload.payload),
        ],
        "another sender": [uploads["b"]],
        "bytes, expected": [sign_message(identities["a"], upload.attempt_id, upload.phase, b"short")],
    }
    for reason, messages in invalid_messages.items():
        for message in messages:
            with pytest.raises(InvalidMessageError, match=reason):
                federation.submit_responses({"a": message})
    with pytest.raises(InvalidMessageError, match="malformed"):
        federation.hub.receive_message("a", b"\xff")
    federation.submit_responses(uploads)
    with pytest.raises(InvalidMessageError, match="repeated"):
        federation.submit_responses({"a": upload})
    assert federation.run_attempt() == "summed"
    assert federation.values == AFTER_SUM


def test_site_rejects_forged_hub_message_model_and_roster(federation):
    site, identities = federation.sites["a"], federation.identities
    opening, model = federation.run_until(Phase.OPEN), federation.aggregator.served
    forged = replace(sign_message(identities["b"], opening.attempt_id, Phase.OPEN, opening.payload), sender="hub")
    with pytest.raises(InvalidMessageError, match="signature"):
        site.receive_message(forged, model)
    with pytest.raises(InvalidMessageError, match="not the one that the hub signed"):
        site.receive_message(opening, Model(model.header, build_change(9)))
    joins = federation.deliver_message(opening)
    joins["b"] = Message(opening.attempt_id, Phase.JOIN, "b", joins["c"].payload, joins["b"].signature)
    payload = msgspec.msgpack.encode(list(joins.values()))
    with pytest.raises(InvalidMessageError, match=r"signature does not match b\.pub"):
        site.receive_message(sign_message(identities["hub"], opening.attempt_id, Phase.ROSTER, payload), model)


def test_wrong_seed_voids_sum(federation):
    commit = federation.run_until(Phase.COMMIT)
    seeds = federation.deliver_message(commit)
    seeds["a"] = sign_message(federation.identities["a"], commit.attempt_id, Phase.REVEAL, bytes(32))
    federation.submit_responses(seeds)
    assert federation.run_attempt() == "void"
    assert (federation.hub.results[-1].detail, federation.values) == ("the check words are not zero", BEFORE_SUM)


def test_uploads_of_equal_vectors_are_uniform_and_independent(federation):
    federation.run_attempt()
    uploads = federation.deliver_message(federation.run_until(Phase.ROSTER))
    data = np.array([np.frombuffer(upload.payload, np.uint8) for upload in uploads.values()])
    assert np.abs(np.corrcoef(data) - np.eye(4)).max() < 6 / np.sqrt(data.shape[1])
    assert data.mean(axis=1) == pytest.approx(127.5, abs=2)


@pytest.mark.parametrize(
    ("agreement", "reason"),
    [
        (create_agreement(DIRECTORY[:5]), "has 5 POIs, and the hub's 6"),
        (create_agreement(DIRECTORY[::-1]), "another --poi-directory"),
        (create_agreement(min_visitors=2), "--min-visitors"),
        (create_agreement(model_config=MODEL_CONFIG | {"seed": "9"}), "--seed"),
    ],
)
def test_site_with_other_settings_does_not_join(federation, agreement, reason):
    federation.sites["a"].restart_site(agreement=agreement)
    with pytest.raises((InvalidMessageError, UsageError), match=reason):
        federation.run_attempt()


def test_directory_can_only_be_extended(federation):
    with pytest.raises(UsageError, match="differs from the 6 POIs"):
        federation.restart_hub(agreement=create_agreement(DIRECTORY[1:]))
    extended = create_agreement([*DIRECTORY, DirectoryEntry("p6", ())])
    for site in federation.sites.values():
        site.restart_site(agreement=extended)
        site.set_visitors(p6=2)
    assert federation.run_attempt() == "summed"
    federation.restart_hub(agreement=extended)
    federation.run_attempt()
    assert federation.hub.state.visitor_totals.tolist() == [16, 16, 16, 0, 0, 0, 8]
