"""Does PAIR work on these logs? The report, A/B tests and the review loop."""
