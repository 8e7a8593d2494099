//! The short form of `cargo xtask chaos`.

#[tokio::test]
async fn promises_hold_on_a_real_control_plane() -> anyhow::Result<()> {
    let outcome = gpu_driver_proof::chaos(1, 6, 15, |fault| println!("{fault}")).await?;
    assert!(outcome.peak.0 > 0, "{outcome}");
    Ok(())
}
