"""`receiver init`, and the example handlers and samples that it writes."""

from tests.cli.project import totals
from tests.support import artifact, status


def saved(project):
    files = (path for path in (project.folder / "output").rglob("*") if path.is_file())
    return {str(path.relative_to(project.folder)): path.read_bytes() for path in files}


def test_the_samples_run_once_and_a_second_pass_runs_nothing(either):
    either.run("init")
    first = either.run("replay", "samples").stdout
    assert "25 deliveries: 22 accepted, 3 duplicates, 0 refused." in first
    assert "succeeded    page_on_call on import, attempt 2" in first
    assert set(either.runs()) == {"succeeded"}
    files = saved(either)
    assert files["output/default/joke.txt"] == b"Well: haha!"
    assert {name: content for name, content in files.items() if name.count("/") == 3} == {
        "output/default/report/summary.txt": "42 orders from Zürich, 1,250.50 € in all.".encode(),
        "output/default/joke/laugh.txt": b"Well: haha!",
        "output/default/translation/french.txt": "Bonjour à tous".encode(),
    }
    second = either.run("replay", "samples").stdout
    assert second.endswith("0 accepted, 25 duplicates, 0 refused.\nNo handler ran.\n")


def test_init_overwrites_nothing(project):
    project.write("receiver.toml", "port = 1")
    project.handlers()
    result = project.json("init")
    assert set(result["kept"]) == {"receiver.toml", "handlers.py"}
    assert (project.folder / "receiver.toml").read_text() == "port = 1"
    assert not (project.folder / "handlers").exists()
    assert project.json("init")["written"] == []


def test_names_from_a_payload_cannot_leave_the_output_folder(project):
    project.run("init")
    names = ["..", "../../up", str(project.folder / "absolute"), "a/b", "a\0b", "\ud83d", "é" * 900]
    payloads = []
    for name in names:
        chunk = artifact(name, artifact_id=name)
        parts = chunk["artifactUpdate"]["artifact"]["parts"]
        parts += [{"raw": "AAE=", "filename": f"{name}/x.{name}"}, {"data": {"n": 1}}]
        payloads += [chunk, status(name)]
    assert project.replay(*payloads) == totals(accepted=len(payloads))
    assert project.runs() == {"succeeded": len(names)}
    files = saved(project)
    assert len(files) == 4 * len(names)
    assert {name.count("/") for name in files} == {2, 3}
