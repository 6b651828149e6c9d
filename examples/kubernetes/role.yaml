# All that asyncrunner needs, in the namespace of its jobs:  kubectl apply -n NAMESPACE -f role.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: asyncrunner}
rules:
  # patch resumes a Job, which is created suspended.
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, watch, patch, delete]}
  # create is used only for dry runs, which show whether a LimitRange or a quota would refuse a Job's Pod.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # Only Events say why a Job has no Pod, or why a volume cannot be mounted.
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
# For asyncrunner in a Pod. For a person's kubeconfig, bind the Role to that user instead.
apiVersion: v1
kind: ServiceAccount
metadata: {name: asyncrunner}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: asyncrunner}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: asyncrunner}
subjects:
  - {kind: ServiceAccount, name: asyncrunner}
