def test_a_line_for_each_check_and_nothing_written(new_run):
    run = new_run()
    outcome = run("--mode=check", "--max_steps=1", "train.lora.rank:2")
    assert outcome.Says("PASS resume: ", "SKIP padding: ").err.count("LoRA adapts") == 1
    assert len(outcome.result["checks"]) == 11 and not run.path.exists()


def test_a_failure_names_its_layer(new_run):
    outcome = new_run()("--mode=check", "train.learning_rate:0", status=1)
    assert "FAIL learning: toy/loss" in outcome.err.splitlines()
    assert outcome.Says("1 of 11 checks failed").result["checks"]["learning"] == "fail"
