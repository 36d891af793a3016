"""Every kind of environment that Python steps, behind the one interface of `base.HostEnvs`."""
