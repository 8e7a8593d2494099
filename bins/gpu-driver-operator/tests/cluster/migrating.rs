//! Migrations from start to end, with the commands of the guide, beside NVIDIA's chart and operator.

mod earlier;
mod fleet;
mod nvidia;
mod round_trip;
mod wrapper;

use anyhow::Result;

use self::fleet::{Fleet, Owner};
use self::nvidia::Nvidia;

#[tokio::test]
async fn a_fleet_goes_in_back_and_in_again_whatever_is_interrupted() -> Result<()> {
    Fleet::under(Nvidia::StandIn, Owner::NvidiaDriver, round_trip::with_interruptions).await
}

#[tokio::test]
async fn a_fleet_that_an_earlier_release_migrated_gets_its_workflow_back() -> Result<()> {
    Fleet::under(Nvidia::StandIn, Owner::ClusterPolicy, earlier::is_adopted_and_goes_back).await
}

mod real_programs {
    use super::*;

    #[tokio::test]
    #[ignore = "needs NVIDIA's chart and operator"]
    async fn a_cluster_policys_driver_goes_in_back_and_in_again() -> Result<()> {
        Fleet::under(Nvidia::real()?, Owner::ClusterPolicy, round_trip::with_interruptions).await
    }

    #[tokio::test]
    #[ignore = "needs NVIDIA's chart and operator"]
    async fn an_nvidia_driver_goes_in_back_and_in_again() -> Result<()> {
        Fleet::under(Nvidia::real()?, Owner::NvidiaDriver, round_trip::with_interruptions).await
    }

    #[tokio::test]
    #[ignore = "needs NVIDIA's chart and operator"]
    async fn a_gpu_cluster_goes_in_back_and_in_again() -> Result<()> {
        Fleet::under(Nvidia::real()?, Owner::BesideGpuCluster, round_trip::without_changes).await
    }

    #[tokio::test]
    #[ignore = "needs NVIDIA's chart and operator"]
    async fn a_fleet_that_an_earlier_release_migrated_gets_its_workflow_back() -> Result<()> {
        Fleet::under(Nvidia::real()?, Owner::ClusterPolicy, earlier::is_adopted_and_goes_back).await
    }
}
