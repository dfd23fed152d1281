from tests.fuzz import fuzz


def test_mutated_bodies_break_nothing(tmp_path, ledger_url):
    answers = fuzz(tmp_path, 2000, seed=1, ledger=ledger_url)
    assert answers.total() == 2000
    assert min(answers[202], answers[400]) > 200, "the mutations must reach both outcomes"
