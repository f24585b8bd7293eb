"""The experiment behind every probe of the prefix cache: does one account hit what another warmed?

`trial_sender` and `experiment` send; `trial`, `trial_counts` and `verdicts` are pure.
"""
