"""`trailcast replay --new`."""

import json

from trailcast.ops.cli import main


def test_new_replay_writes_and_scores_unvisited_pois(tmp_path, capsys):
    events_path, output_directory = tmp_path / "events.jsonl", tmp_path / "out"
    events = [{"type": "poi", "poi": f"p{index}", "visibility": "public"} for index in range(6)]
    visited_indices = [0, 1, 0, 2, 2, 3, 1, 0, 4, 0]
    for hour, index in enumerate(visited_indices):
        events.append({"id": f"v{hour}", "user": "u", "poi": f"p{index}", "time": f"2024-03-04T{hour:02}:00:00Z"})
    events_path.write_text("".join(json.dumps(event) + "\n" for event in events))

    main(["replay", str(events_path), "--new", "--out", str(output_directory), "--text-encoder", "none"])

    lines = (output_directory / "recommendations.jsonl").read_text().splitlines()
    rankings = {record["after"]: {scored["poi"] for scored in record["pois"]} for record in map(json.loads, lines)}
    for hour in range(len(visited_indices)):
        assert rankings[f"v{hour}"] == {f"p{index}" for index in range(6) if index not in visited_indices[: hour + 1]}
    report = json.loads((output_directory / "report.json").read_text())
    assert report["new"] and report["timing"]["next_visit"]["targets"] == 2
    assert (report["discovery"]["served"]["targets"], report["discovery"]["served"]["acc@5"]) == (1, 1)
    assert "last 1 first visits" in capsys.readouterr().out


def test_new_replay_omits_pois_that_left_the_history(tmp_path):
    events = [{"type": "poi", "poi": f"p{index}", "visibility": "public"} for index in range(50)]
    events += [{"user": "u", "poi": f"p{index}", "time": 1_700_000_000 + 60 * index} for index in range(45)]
    (events_path := tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))

    main(["replay", str(events_path), "--new", "--history", "3", "--top", "50", "--out", str(tmp_path)])

    records = map(json.loads, (tmp_path / "recommendations.jsonl").read_text().splitlines())
    rankings = [{scored["poi"] for scored in record["pois"]} for record in records]
    assert rankings == [{f"p{index}" for index in range(count, 50)} for count in range(1, 46)]
