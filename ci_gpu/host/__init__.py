"""Measures the job's use of its host: CPU, memory, disk and network.

The way in is `host_sampler.HostSampler`. At each tick, `membership` adds the job's new processes to a
`tree`, and `meter` makes one sample from that tree, the job's cgroups and its network namespaces.
"""
