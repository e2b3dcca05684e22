"""The training loop, its state and the callbacks that control it.

`loop` passes batches to `Trainer.train_step`, which assigns them to updates. `step_functions`
defines an update's computation, and `micro_batches` compiles and runs it.
"""
