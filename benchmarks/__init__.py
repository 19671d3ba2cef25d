"""Speed beside the peers (`make bench`), and learning over ten seeds (`make bench-learning`)."""
