runners:
  asyncrunner:
    load: asyncrunner.galaxy.runner:SidecarRunner
    state: /srv/galaxy/asyncrunner    # as given to `asyncrunner serve --state`
handling:
  assign: [db-self]
execution:
  default: tpv
  environments:
    tpv:
      runner: dynamic_tpv
      tpv_config_files: [/srv/galaxy/tpv.yml]
