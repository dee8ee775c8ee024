//! A cluster's one address is a load balancer, which is slow to notice that a copy has died.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};

use super::*;

/// After the first connection, it closes three in four.
async fn policy_through_balancer(cluster: &Cluster) -> Policy {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, to) = (listener.local_addr().unwrap(), cluster.address());
    tokio::spawn(async move {
        for number in 0.. {
            let (mut near, _) = listener.accept().await.unwrap();
            if number % 4 == 0 {
                tokio::spawn(async move {
                    copy_bidirectional(&mut near, &mut TcpStream::connect(to).await?).await
                });
            }
        }
    });
    Policy::new(&cluster.name, &[&address.to_string()])
}

#[tokio::test]
async fn a_lost_answer_is_looked_up_through_the_copy_that_lives() {
    let (eu, us) = (Cluster::start("eu", 3), Cluster::start("us", 3));
    let policies = [policy_through_balancer(&eu).await, us.policy().priority(2)];
    let gateway = Gateway::start(&policies).await;
    for _ in 0..3 {
        eu.fail_next(1, Fault::Lose(Loss::Disconnect));
        assert!(gateway.call().grpc().await.server().starts_with("eu"));
    }
    assert_eq!((eu.allocated().len(), us.allocated().len()), (3, 0));
}

#[tokio::test]
async fn a_release_is_carried_out_by_the_copy_that_lives() {
    let eu = Cluster::start("eu", 3);
    let gateway = Gateway::start(&[policy_through_balancer(&eu).await]).await;
    for count in 1..=3 {
        let handle = handle_of(&gateway.call().grpc().await);
        eu.drop_connections();
        let released = release(gateway.call(), &handle, Via::Tonic).await;
        assert_eq!((released.code, orphans(&eu).len()), (Code::Ok, count));
    }
}

#[tokio::test]
async fn a_balancer_that_is_slow_to_close_is_not_dialled_again_before_the_failover() {
    static OPEN: AtomicUsize = AtomicUsize::new(0);
    static MOST_OPEN: AtomicUsize = AtomicUsize::new(0);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let slow = Policy::new("eu", &[&listener.local_addr().unwrap().to_string()]);
    tokio::spawn(async move {
        loop {
            let (connection, _) = listener.accept().await.unwrap();
            MOST_OPEN.fetch_max(OPEN.fetch_add(1, SeqCst) + 1, SeqCst);
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(700)).await;
                OPEN.fetch_sub(1, SeqCst);
                drop(connection);
            });
        }
    });
    let us = Cluster::start("us", 1);
    let gateway = Gateway::start(&[slow, us.policy().priority(2)]).await;
    assert!(gateway.call().grpc().await.server().starts_with("us"));
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(MOST_OPEN.load(SeqCst), 1);
}
