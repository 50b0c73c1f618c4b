#!/usr/bin/env bash
# Builds the image and pushes it to Amazon ECR in the one format that SageMaker takes.
set -euo pipefail

readonly DOCKER_V2=application/vnd.docker.distribution.manifest.v2+json

usage() {
    cat <<'TEXT'
Usage: ./build_and_push.sh [OPTIONS] [REPOSITORY] [-- BUILD_OPTIONS...]

Build the Stoker image, push it to the ECR repository REPOSITORY (default: stoker), and print
its address with its digest. The repository is created if need be. Progress goes to stderr.

  --cpu            Build the CPU image, for Serverless Inference.
  --huggingface    Add the packages of AWS's last Hugging Face image, and default to its dialect.
  --torchserve     Build the image that takes the place of pytorch/torchserve.
  --tag TAG        Default: gpu or cpu, with torchserve- before or -huggingface after it.
  --region REGION  Default: the AWS CLI's. Any partition works.
  --registry HOST  Log in and push here, such as a VPC endpoint, instead of ECR's own address.
  --engine ENGINE  docker or podman. Default: the first of them that works.
  --no-push        Only build, and print the local name. Needs no AWS account.
  --context DIR    Build the Dockerfile in DIR, as `stoker build` does for a model.
  --check          Only check the engine and, unless with --no-push, the repository.
  -h, --help       Show this text.

BUILD_OPTIONS go to the engine, such as: -- --build-arg BASE_IMAGE=my/base
TEXT
}

fail() {
    printf '%s: %s\n' "${BUILD_COMMAND_NAME:-build_and_push.sh}" "$1" >&2
    exit "${2:-1}"
}

has() {
    command -v "$1" >/dev/null
}

read_arguments() {
    repository='' tag='' region='' registry='' engine='' kind=gpu dialect='' should_push=true
    context=$(dirname "${BASH_SOURCE[0]}") should_build=true target=''
    while (($#)); do
        case $1 in
        --cpu) kind=cpu ;;
        --huggingface) dialect=huggingface ;;
        --torchserve) target=torchserve ;;
        --no-push) should_push=false ;;
        --check) should_build=false ;;
        --tag=* | --region=* | --registry=* | --engine=* | --context=*)
            set -- "${1%%=*}" "${1#*=}" "${@:2}"
            continue
            ;;
        --tag | --region | --registry | --engine | --context)
            [[ -n ${2:-} && $2 != -* ]] || fail "$1 needs a value." 2
            printf -v "${1#--}" %s "$2"
            shift
            ;;
        -h | --help)
            usage
            exit
            ;;
        --)
            shift
            break
            ;;
        -*) fail "There is no option $1. See --help." 2 ;;
        *)
            [[ -z $repository ]] || fail "Give one repository, not $repository and $1." 2
            repository=$1
            ;;
        esac
        shift
    done
    # For a pod with a GPU, KServe adds -gpu to a tag that does not end so.
    repository=${repository:-stoker} tag=${tag:-${target:+$target-}$kind${dialect:+-$dialect}}
    [[ $repository =~ ^[a-z0-9]+([._/-][a-z0-9]+)*$ ]] ||
        fail "$repository is not a repository's name. Use a-z and 0-9, joined by . _ - or /." 2
    [[ $tag =~ ^[[:alnum:]_][[:alnum:]_.-]{0,127}$ ]] ||
        fail "$tag is not a tag. Use letters, digits, and . _ or -." 2
    [[ $engine =~ ^(docker|podman)?$ ]] || fail "--engine must be docker or podman." 2

    # SageMaker's GPU and serverless hosts are x86-64, whatever this machine is.
    build_options=(--platform linux/amd64 ${target:+--target "$target"})
    if [[ $kind == cpu ]]; then
        build_options+=(--build-arg BASE_IMAGE=ubuntu:24.04)
    fi
    if [[ -n $dialect ]]; then
        build_options+=(--build-arg DIALECT=huggingface)
        build_options+=(--build-arg "TORCH_PACKAGES=torch==2.10.0 torchvision==0.25.0 torchaudio==2.10.0")
    fi
    build_options+=("$@")
}

# Prints why an engine cannot be used, or nothing.
trouble_with() {
    if ! has "$1"; then
        echo "$1 is not installed."
    elif ! "$1" info >/dev/null 2>&1; then
        echo "$1 is installed, but \`$1 info\` fails. Is it running, and may this user call it?"
    elif [[ $1 == docker ]] && ! docker buildx version >/dev/null 2>&1; then
        echo "docker lacks its buildx plugin."
    fi
}

choose_engine() {
    local troubles='' trouble
    for engine in ${engine:-docker podman}; do
        trouble=$(trouble_with "$engine")
        [[ -n $trouble ]] || return 0
        troubles+=" $trouble"
    done
    fail "There is no container engine to build with.$troubles"
}

ecr() {
    AWS_PAGER='' aws ecr "$@" --region "$region"
}

# Before the build, so that a missing permission does not cost ten minutes.
prepare_repository() {
    has aws || fail "The AWS CLI is not installed. Pushing needs it."
    region=${region:-${AWS_REGION:-${AWS_DEFAULT_REGION:-$(aws configure get region || true)}}}
    [[ -n $region ]] || fail "No AWS region is set. Use --region, or run \`aws configure\`."
    aws sts get-caller-identity --region "$region" >/dev/null ||
        fail "The AWS CLI has no working credentials. Run \`aws configure\` or \`aws sso login\`."

    # ECR gives the address itself, so its domain is right in every partition.
    local answer
    if ! answer=$(ecr describe-repositories --repository-names "$repository" 2>&1); then
        [[ $answer == *RepositoryNotFoundException* ]] ||
            fail "Cannot look up the repository $repository: $answer"
        ecr create-repository --repository-name "$repository" >/dev/null ||
            fail "Cannot create the repository $repository. That needs ecr:CreateRepository."
        echo "Created the repository $repository in $region." >&2
    fi
    answer=$(ecr describe-repositories --repository-names "$repository" \
        --query 'repositories[0].repositoryUri' --output text)
    registry=${registry:-${answer%%/*}}
    ecr get-login-password | "$engine" login --username AWS --password-stdin "$registry" >&2 ||
        fail "Cannot log in to $registry. That needs ecr:GetAuthorizationToken."
}

# SageMaker refuses OCI manifests and indexes, which both engines make unless told otherwise.
build() {
    local command=(podman build --format docker)
    if [[ $engine == docker ]]; then
        command=(docker buildx build --provenance=false --output 'type=docker,oci-mediatypes=false')
        # Only the builder inside the daemon, which has its context's name, can build on a local
        # image. A --builder among the options still comes first.
        BUILDX_BUILDER=${BUILDX_BUILDER:-$(docker context show || echo default)}
        export BUILDX_BUILDER
    fi
    "${command[@]}" --tag "$1" "${build_options[@]}" "$context" >&2 ||
        fail "The build failed. Nothing was pushed."
}

# Sets `digest`.
push() {
    local refusal="Cannot push $1. That needs ecr:PutImage and the layer upload actions." report
    if [[ $engine == podman ]]; then
        digest_file=$(mktemp)
        trap 'rm -f "$digest_file"' EXIT
        podman push --format v2s2 --digestfile "$digest_file" "$1" >&2 || fail "$refusal"
        digest=$(<"$digest_file")
    else
        docker push "$1" >&2 || fail "$refusal"
        # Docker's push has no option for the format, so see what arrived.
        report=$(docker buildx imagetools inspect "$1")
        [[ $(awk '$1 == "MediaType:" { print $2; exit }' <<<"$report") == "$DOCKER_V2" ]] ||
            fail "Docker pushed an OCI manifest, which SageMaker refuses. Use --engine podman."
        digest=$(awk '$1 == "Digest:" { print $2; exit }' <<<"$report")
    fi
}

read_arguments "$@"
choose_engine
if $should_push; then
    prepare_repository
fi
$should_build || exit 0
if $should_push; then
    build "$registry/$repository:$tag"
    push "$registry/$repository:$tag"
    echo "$registry/$repository@$digest"
else
    build "$repository:$tag"
    echo "$repository:$tag"
fi
