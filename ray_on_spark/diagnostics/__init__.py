"""Self-checks for users: the doctor, which tests their Spark application, and the demo."""
