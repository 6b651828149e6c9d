# Each attempt after a lack of memory gets twice as much: 100M, 200M, 400M, 800M.
global:
  default_inherits: default
tools:
  default:
    cores: 1
    mem: |
      resubmissions = sum(each.state == "resubmitted" for each in job.state_history)
      100 / 1024 * 2 ** resubmissions
    resubmit:
      with_more_memory:
        condition: memory_limit_reached and attempt <= 3
        destination: tpv
destinations:
  cluster:
    runner: asyncrunner
    params:
      nativeSpecification: --nodes=1 --ntasks={cores} --mem={round(mem * 1024)} --time=10
      embed_metadata_in_job: false
