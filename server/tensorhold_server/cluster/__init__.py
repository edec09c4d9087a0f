"""Releases across hosts. etcd decides membership and order, and the servers only move immutable bytes.

It is imported only with `--cluster`. `member.py` puts the parts together.
"""
