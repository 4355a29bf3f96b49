"""The tuner.

`run` starts a search and `session` leads it: `budget` picks a task, that task's `search` proposes
candidates (`evolution`, `cost_model`, `recipes`), and a runner (`local`, `cluster`) has worker
processes build, check and time them. Results go to the `database`, and everything that happens is
told as `events`.
"""
