# asyncrunner check --failures error,error,error    shows the attempts, with no pool
# asyncrunner run -- false                          makes them
backends:
  pool: {type: htcondor}
default: first
destinations:
  first: {resolver: "rules.py:first", params: {base_mb: 1024}}
  second: {resolver: "rules.py:second", params: {base_mb: 1024}}
  third: {resolver: "rules.py:third", params: {base_mb: 1024}}
