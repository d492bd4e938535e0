"""Lightning callbacks that observe an `LFMMILoss` through a forward hook.

Each callback is a `LossListener`, which passes the loss's results to an evaluator and logs the
evaluator's metrics. The listener uses `forward_hook.py` (the hook on the loss), `schedule.py`
(which validation runs to evaluate), `ranks.py` (gathering records across processes), `reporter.py`
(tags) and `logger_adapters.py` (loggers and directories). The figures are in `visualization/`.
"""
