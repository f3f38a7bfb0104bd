"""Federation of sites by secure aggregation (Bonawitz et al., 2017), with a retry in place of secret sharing.

`Hub` and `Site` are state machines without I/O. They exchange the signed messages of `protocol`, and a site's upload
is the vector of `encoding` under the masks of `masking`.
"""
