"""Using the model through real daemons."""


def test_a_run_that_serves_stays_rotates_and_takes_newcomers(start_run):
    run = start_run(tokens=12_000, serve=True, rotation__interval_s=1.0)
    run.coordinator()
    first = [run.worker() for _ in range(2)]
    run.wait(lambda: run.status().phase == "serving", "the run to serve")
    assert all("frozen" in worker.log for worker in first)
    epoch = run.status().rotations
    newcomer = run.worker()
    run.wait_for_log(newcomer, "Serving stage")
    run.wait(lambda: run.peer(newcomer).gauges.epoch > epoch + 2, "rotations")


def test_a_budget_of_zero_serves_at_once(start_run):
    run = start_run(tokens=0, rotation__interval_s=1.0)
    run.coordinator()
    [run.worker() for _ in range(2)]
    run.wait(lambda: run.status().rotations > 1, "the run to serve")
    newcomer = run.worker()
    run.wait_for_log(newcomer, "Serving stage")
    from node.offline import load_model

    assert len(load_model(run.folder).weights) == 2
