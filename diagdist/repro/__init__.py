"""The scenarios that live checks run, and standalone reproducers made from them."""
