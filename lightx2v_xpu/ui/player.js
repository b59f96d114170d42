// Plays one video, or a comparison's two as one: whichever the user touches leads.
function player(root) {
  const videos = [...root.querySelectorAll("video")];
  const counter = root.querySelector(".counter");
  const fps = Number(root.dataset.fps);
  const frames = Number(root.dataset.frames);
  const frameOf = (video) => Math.min(Math.floor(video.currentTime * fps + 1e-3), frames - 1);

  // Our own seeks and pauses raise the same events as the user's, and must not be passed back.
  const sent = new Map();
  const stopped = new Set();
  const isFollowing = (video) => Math.abs(video.currentTime - sent.get(video)) < 1e-3;
  function seek(video, time) {
    if (Math.abs(video.currentTime - time) < 1e-4) return;
    sent.set(video, time);
    video.currentTime = time;
  }

  // In a frame's middle, since at its edge two players may round to different frames.
  function stopAt(frame) {
    for (const video of videos) {
      if (!video.paused) stopped.add(video);
      video.pause();
      seek(video, (frame + 0.5) / fps);
    }
  }

  // A pause that comes before the play has begun rejects it, which is no fault.
  const play = (video) => video.play().catch(() => {});

  for (const video of videos) {
    const others = videos.filter((other) => other !== video);
    const on = (type, handler) => video.addEventListener(type, handler);
    on("play", () => video.paused || others.forEach(play));
    on("pause", () => stopped.delete(video) || (video.paused && stopAt(frameOf(video))));
    on("seeking", () => isFollowing(video) || others.forEach((other) => seek(other, video.currentTime)));
    on("seeked", () => video.seeking || sent.delete(video));
    on("ratechange", () => others.forEach((other) => (other.playbackRate = video.playbackRate)));
    on("timeupdate", () => (counter.textContent = `Frame ${frameOf(video) + 1} of ${frames}`));
  }
  for (const button of root.querySelectorAll("[data-step]")) {
    button.onclick = () => stopAt((frameOf(videos[0]) + Number(button.dataset.step) + frames) % frames);
  }

  const ready = (video) => new Promise((resolve) => video.addEventListener("canplay", resolve, { once: true }));
  if (!matchMedia("(prefers-reduced-motion: reduce)").matches) {
    Promise.all(videos.map(ready)).then(() => videos.forEach(play));
  }
}
